"""The types of result.json, programs.jsonl and calls.jsonl. None is what a system did not report.

They are typed dicts, so a file opens with the very keys that it has, known or not. A file without a required
key is damaged. Any other may be missing from an older file, so a key that is added is never required.
"""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired, Required, TypedDict

FORMAT = 1
OTHER_TENANTS, NO_TENANT = "(others)", "(none)"
# A median would hide these, if they befell only some of the repeats.
FAULT_COUNTS = ("failed", "retried_calls", "lost_replicas")

ErrorKind = Literal["unsupported", "backend", "other"]
Phase = Literal["queue", "prefill", "transfer", "preempted", "decode"]
Spread = dict[str, float | None]
"""The mean, and percentiles such as p95."""
Groups = dict[str, dict[str, float | None]]
"""A few figures for each turn, or each tenant."""
Verdict = Literal["ok", "target", "backlog", "failures", "unequal work", "client", "cut short"]
WarningKind = Literal[
    "unequal work", "ignored constraint", "stream", "retries", "time cap", "client", "ceilings", "other"
]
Settings = dict[str, Any]
"""A run's config. Each workload and system brings keys of its own."""


class Metrics(TypedDict, total=False):
    duration_s: Required[float]
    programs_per_s: Required[float | None]
    output_tokens_per_s: float | None
    hit_rate: Required[float | None]
    optimal_hit_rate: Required[float | None]
    offline_hit_rate: float | None
    batch_size: float | None
    accuracy: float | None
    tree_share: float | None
    overhead_share: float | None
    roofline: dict[str, float | None]
    peak_rss_mb: float | None
    latency_s: Required[Spread]
    ttft_s: Required[Spread]
    tpot_s: Spread
    itl_s: Spread
    in_system_s: Spread
    host_hit_rate: float | None
    graph_share: float | None
    goodput: float | None
    attainment: float | None
    capacity: float | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None


class Tokens(TypedDict):
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None


class Work(TypedDict, total=False):
    """What a system counts itself, under these names in its `stats`."""

    forward_passes: int | None
    computed_tokens: int | None
    jumped_tokens: int | None
    drafted_tokens: int | None
    accepted_tokens: int | None
    evicted_tokens: int | None
    preemptions: int | None
    encoded_pictures: int | None
    speculation_hits: int | None
    speculation_misses: int | None
    retried_calls: int | None
    lost_replicas: int | None
    host_cached_tokens: int | None
    preempted_tokens: int | None
    uncheckpointed_tokens: int | None
    transferred_tokens: int | None
    graph_passes: int | None


class Counts(Tokens, Work):
    programs: int
    failed: int
    calls: NotRequired[int]
    calls_per_replica: NotRequired[list[int]]
    recomputed_tokens: NotRequired[int | None]


class Figures(TypedDict):
    metrics: Metrics
    counts: Counts
    by_turn: NotRequired[Groups]
    by_tenant: NotRequired[Groups]


class Step(TypedDict):
    """One rate, held against the target. At rate 0, programs ran one at a time."""

    rate: float
    verdict: Verdict
    programs: int
    programs_per_s: float | None
    attainment: float | None
    latency_s: Spread
    ttft_s: Spread
    tpot_s: Spread
    is_tentative: NotRequired[bool]
    """It only guided a search: it was short, or its rate was tried again."""


def deciding(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if not step.get("is_tentative")]


class RepeatRecord(Figures):
    complete: bool
    is_abridged: NotRequired[bool]
    """A published file leaves out optional figures that equal the result's own. Reading restores them."""
    steps: NotRequired[list[Step]]


class WorkloadRecord(TypedDict):
    name: str
    size: int
    full_size: int
    data_source: str
    fingerprint: str
    is_sampled: bool
    is_nearly_greedy: NotRequired[bool]
    """Its outputs are random only at near-ties."""
    stand_in: NotRequired[str | None]
    """What replaces data that the paper had."""
    source: NotRequired[str | None]


class Quality(TypedDict):
    """Against float32, over so many tokens of the text with this fingerprint."""

    kl_divergence: float
    top1_agreement: float
    tokens: int
    fingerprint: str


class Cause(TypedDict):
    """A place where prompts that are otherwise alike first differ, as `explain` names it."""

    kind: str
    position: int


class Setup(TypedDict):
    """What is known before the first repeat."""

    created: NotRequired[str]
    sweep: NotRequired[str]
    is_companion: NotRequired[bool]
    warnings: NotRequired[list[str]]
    warning_kinds: NotRequired[list[WarningKind]]
    """One for each warning. Code reads these, and the text is for people."""
    inputs: NotRequired[dict[str, str]]
    """For each setting that names local files, their hash."""
    modules: NotRequired[list[list[str]]]
    """The name and hash of each module of the user's own. As a key, a name such as `auth` would hide it."""
    quality: NotRequired[Quality]
    causes: NotRequired[list[Cause]]
    workload: WorkloadRecord
    system: dict[str, Any]
    """With `is_own_engine`, and the details of its `SystemInfo`, which are its own to name."""
    model: dict[str, Any]
    config: Settings
    environment: dict[str, Any]


class Result(Setup, Figures):
    """A gap has only `format`, `status`, `reason`, the workload's name and `config`."""

    format: int
    status: Literal["ok", "partial", "failed", "unsupported"]
    reason: NotRequired[str]
    published_from: NotRequired[str]
    """A hash of the place of the run that this is a copy of."""
    repeats: list[RepeatRecord]
    warm: NotRequired[Figures]
    """Of the later repeats, if they found a cache that the first had filled. The rest is the first's."""


class Answer(TypedDict):
    """One run of one program, as far as it is published."""

    id: str
    repeat: int
    variables: dict[str, Any]
    error: str | None
    """For people: the exception's class, a colon and its message. Code reads the kind."""
    error_kind: NotRequired[ErrorKind]


class ProgramLine(Answer, Tokens):
    start_s: float
    latency_s: float
    ttft_s: float | None
    calls: int
    in_system_s: NotRequired[float]
    tenant: NotRequired[str]


class CallLine(Tokens):
    """Its times count from the start of its repeat. It holds no text and no tenant."""

    program: str
    repeat: int
    turn: int
    replica: int | None
    prefill_replica: int | None
    arrival_s: float
    admission_s: float | None
    first_token_s: float | None
    end_s: float
    preemptions: int | None
    max_itl_s: float | None
    # The seconds in each phase, which add up to the whole call.
    queue_s: float | None
    prefill_s: float | None
    transfer_s: float | None
    preempted_s: float | None
    decode_s: float | None
