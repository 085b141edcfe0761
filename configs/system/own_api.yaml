# Our own server, started for the run and reached through OpenAI's API: a stand-in for a paid one.
_target_: sglang_repro.baselines.own_api.OwnApi
name: own_api
label: null
build: official  # for vLLM; here so that a sweep of both can set it
program_share: 1
model_path: ${model.path}
