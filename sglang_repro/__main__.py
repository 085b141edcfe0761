"""`sglang-repro VERB`, which is `python -m sglang_repro.VERB`."""

import runpy
import sys

VERBS = {
    "run": "measure a workload on a system",
    "report": "draw the figures, tables and claims of a folder of results",
    "compare": "fail if a new run is worse than an old one",
    "serve": "serve the engine over HTTP",
    "explain": "say what a prefix cache could save on a log, and why it misses",
    "size": "find the cheapest GPUs that would serve a log within latency targets",
}

USAGE = "usage: sglang-repro VERB [ARGUMENTS]\n\n" + "\n".join(
    f"  {verb:9}{summary}" for verb, summary in VERBS.items()
)


def main() -> None:
    verb = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if verb in ("-h", "--help"):
        print(USAGE)
    elif verb in VERBS:
        # As under `python -m`, a policy's module may lie in the current folder.
        sys.path.append("")
        runpy.run_module(f"sglang_repro.{verb}", run_name="__main__")
    else:
        raise SystemExit(f"error: unknown command {verb!r}; there are {', '.join(VERBS)}")


if __name__ == "__main__":
    main()
