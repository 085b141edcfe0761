# This project's engine, whose rules are the defaults. docs/simulator.md describes the other keys.
rules: {}
overheads: {step_us: 300, sequence_us: 5, layer_us: 15, launch_us: 300, request_us: 0, prompt_token_us: 0}
