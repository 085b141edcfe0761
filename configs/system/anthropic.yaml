# Anthropic's Messages API, for workload=trace. Its key comes from ANTHROPIC_API_KEY, and is never stored.
_target_: sglang_repro.lang.backends.anthropic.Anthropic
name: anthropic
label: null
build: official  # for vLLM; here so that a sweep of both can set it
program_share: 1
base_url: ???  # such as https://api.anthropic.com, where every call is billed
served_model: ${model.path}
model_name: ${.served_model}
timeout: 600   # seconds that a call may go without a new token
max_retries: 2
metrics_url: null  # the server's /metrics, read during each repeat
