"""The data that its authors keep on GitHub, each file pinned to a commit and a checksum.

The checksums are those of copies. ReAct's copy is of the pinned commit. SGLang's three are of an earlier one,
and were compared with an index of the pinned commits: the topics in full, the others by length and ending.
"""

from sglang_repro.harness.data.downloads import GitHubFile

REACT_EXAMPLES = GitHubFile(
    "ysymyth/ReAct",
    "6bdb3a1fd38b8188fc7ba4102969fe483df8fdc9",
    "prompts/prompts_naive.json",
    "f35e8c17bbd620b90857712484c51005f5440641a37cff0b042b82ac7f3d71b5",
)
REACT_TRACES = GitHubFile(
    "sgl-project/sglang",
    "5d2c83e6bb27e91c893e5fc11f6c268790a2a538",
    "benchmark/react/hotpotqa_100.jsonl",
    "41d0a75d73dd207a3fa3adb1440441d5a41442ed94eb19b2e38c3a00cc4519e9",
)
ARTICLES = GitHubFile(
    "sgl-project/sglang",
    "20c02154ebef667e565158c5530f5458bdc2017f",
    "benchmark/llm_judge/articles.jsonl",
    "93009b217ed48461bd43b7e3b701e33240717d2fb66a3d53a102ee0cc2f860fd",
)
TOPICS = GitHubFile(
    "sgl-project/sglang",
    "20c02154ebef667e565158c5530f5458bdc2017f",
    "benchmark/tip_suggestion/topic.jsonl",
    "f7ea310d8f01322630d5e8329934d790568aae14137f29062f8dac5e302321f4",
)
