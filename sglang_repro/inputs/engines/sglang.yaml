# This project's engine, whose rules are the defaults. docs/simulator.md describes the other keys.
rules: {}
# The first three are from decode steps of one run on an H100. launch_us is an assumption.
overheads: {step_us: 80, sequence_us: 12, layer_us: 10, launch_us: 300, request_us: 0, prompt_token_us: 0}
