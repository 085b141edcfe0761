"""The calls that waited longest, and where their time went."""

import pandas as pd

TIMES = {
    "arrival_s": "Arrival (s)",
    "ttft_s": "To first token (s)",
    "max_itl_s": "Longest gap (s)",
    "queue_s": "Queueing (s)",
    "prefill_s": "Prefill (s)",
    "transfer_s": "KV transfer (s)",
    "preempted_s": "Preempted (s)",
    "decode_s": "Decode (s)",
}
COUNTS = {
    "repeat": "Repeat",
    "turn": "Turn",
    "replica": "Replica",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Cached tokens",
    "preemptions": "Preemptions",
}


def slowest(calls: pd.DataFrame, count: int) -> pd.DataFrame:
    """So many by their first token, and then half as many by their longest gap between tokens."""
    late = calls.sort_values(["ttft_s", "latency_s"], ascending=False).head(count)
    stalled = calls.drop(late.index).dropna(subset="max_itl_s")
    return pd.concat([late, stalled.sort_values("max_itl_s", ascending=False).head(count // 2)])


def call_rows(calls: pd.DataFrame) -> list[dict[str, str]]:
    def shown(value: float, form: str) -> str:
        return "n/a" if pd.isna(value) else format(value, form)

    times = {name: title for name, title in TIMES.items() if name != "transfer_s" or calls[name].any()}
    return [
        {
            "Result": call["cell"],
            "Program": str(call["program"]),
            **{title: shown(call[name], ",.0f") for name, title in COUNTS.items()},
            **{title: shown(call[name], ",.3f") for name, title in times.items()},
        }
        for call in calls.to_dict("records")
    ]
