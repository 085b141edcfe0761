# Any running server with OpenAI's API. Its key comes from OPENAI_API_KEY, and is never stored.
_target_: sglang_repro.lang.backends.openai_server.MeasuredServer
name: openai
label: null
build: official  # for vLLM; here so that a sweep of both can set it
program_share: 1
base_url: ???
flush_url: null  # posted to before each repeat, such as SGLang's /flush_cache
served_model: ${model.path}  # left at the default model, the one that the server lists is used
model_name: ${.served_model}
is_chat_model: null
tokenizer: null  # a Hub name or folder, to send roles through the completions route
stream: true     # for the time to the first token
timeout: 600     # seconds that a call may go without a new token
max_retries: 2   # each retry is counted in the result
metrics_url: null  # its /metrics, read during each repeat
