defaults:
  - serve_schema
  - command
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

host: 127.0.0.1
port: 30000  # 0 takes a free one
api_key: ${oc.env:SGLANG_REPRO_API_KEY,null}
served_model: null
max_body_bytes: 33554432
max_queue: 1024

hydra:
  help:
    header: |
      usage: sglang-repro serve KEY=VALUE...

      Serves the engine over HTTP.
