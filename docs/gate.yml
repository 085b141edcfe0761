# Copy to .github/workflows/, and set the two values under `env`. PROGRAM is a program, or a log that the
# repository holds. The job fails if the pull request makes its prompts dearer, and says why.
# To gate an engine or a server instead, run `sglang-repro compare` as in gate.md.
name: Prompt cache gate

on: pull_request

permissions:
  contents: read

env:
  PROGRAM: my_agent.py
  SGLANG_REPRO: git+URL_OF_THIS_PROJECT

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$SGLANG_REPRO"
      - run: |
          old=$(mktemp -d)
          git archive "$BASE" | tar -x -C "$old"
          (cd "$old" && sglang-repro explain "$PROGRAM" --json) > "$old/baseline.json"
          sglang-repro explain "$PROGRAM" --baseline "$old/baseline.json"
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
