"""The formats of logs. To add one, describe it in a `Format`, and list it here."""

from sglang_repro.traffic.read.formats import apis, benchmarks, gateways, traces

# A record has the first format that its keys match.
FORMATS = (
    gateways.OPENTELEMETRY,
    gateways.LANGFUSE,
    gateways.LITELLM,
    traces.WEKA,
    traces.BAILIAN,
    traces.AZURE,
    traces.BURSTGPT,
    benchmarks.TAU_BENCH,
    benchmarks.SHAREGPT,
    benchmarks.AIPERF,
    benchmarks.GUIDELLM,
    traces.MOONCAKE,
    apis.BATCH_OUTPUT,
    apis.RESPONSES,
    apis.ANTHROPIC,
    apis.BATCH_INPUT,
    apis.OPENAI,
    traces.LMCACHE,
)
# Few keys show these, so they are not tried if the user has mapped a prompt.
LAST_RESORTS = (gateways.BARE_SPANS, apis.LENGTHS)
