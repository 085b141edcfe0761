# A system of your own. Its other keys, added with +system.NAME=VALUE, are its arguments.
_target_: ???
name: custom
label: null
build: official  # for vLLM; here so that a sweep of both can set it
program_share: 1
