defaults:
  - serve_schema
  - command
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

host: 127.0.0.1
port: 30000  # 0 takes a free one
api_key: null  # or SGLANG_REPRO_API_KEY
served_model: null
max_body_bytes: 33554432
max_queue: 1024

hydra:
  help:
    template: |
      usage: sglang-repro serve KEY=VALUE...

      Serves the engine over HTTP, with OpenAI's routes under /v1.

      Examples:
        serve                                     the default model on 127.0.0.1:30000
        serve model=smollm2-360m port=8000        another preset, on another port
        serve model.path=NAME_OR_FOLDER           a model from the Hub or from disk
        serve system.cache=none                   without RadixAttention

      Common settings:
        host=127.0.0.1                  the address to listen on
        api_key=KEY                     require this key; or set SGLANG_REPRO_API_KEY
        served_model=NAME               the model's name for clients
        device=auto                     or cpu, or cuda
        system.kv_tokens=20000          the size of the KV pool

      To see every setting and its value: serve --cfg job
