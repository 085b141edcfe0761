"""One file, run by SGLang's own frontend and then by ours, against our server."""

import json
import sys

import pytest

from tests.support.peers import peer_python, run_peer
from tests.support.servers import serving

pytestmark = pytest.mark.peers

PROGRAM = """
import json, sys
import sglang as sgl

@sgl.function
def tour(s, country):
    s += f"The capital of {country} is" + sgl.select("city", choices=[" Rome", " Paris", " Kuala Lumpur"])
    s += ". It lies in" + sgl.gen("where", max_tokens=12, stop=[".", ","])
    forks = s.fork(2)
    for fork, topic in zip(forks, ["food", "weather"]):
        fork += f". Its {topic} is" + sgl.gen("remark", max_tokens=5)
    forks.join()
    s += ". Is it a city? " + sgl.gen("is_city", regex="Yes|No")

sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
states = tour.run_batch([{"country": "France"}, {"country": "Malaysia"}], temperature=0)
print(json.dumps({
    "variables": [[state[name] for name in ("city", "where", "remark", "is_city")] for state in states],
    "streamed": "".join(tour.run(country="Italy", temperature=0, stream=True).text_iter()),
    "scores": [tokens[-1][0] for tokens in states[1].get_meta_info("city")["input_token_logprobs"]],
}))
"""


def test_gen_select_and_fork(smollm2, tmp_path):
    theirs = peer_python(
        "sglang",
        "--no-deps sglang==1.0.1",
        "requests numpy tqdm pydantic pybase64 aiohttp IPython setproctitle msgspec",
    )
    ours = PROGRAM.replace("import sglang as", "import sglang_repro as")
    with serving(smollm2) as url:
        expected, found = (
            json.loads(run_peer(python, "-c", source, url, cwd=tmp_path).splitlines()[-1])
            for python, source in ((theirs, PROGRAM), (sys.executable, ours))
        )
    assert [variables[0] for variables in expected["variables"]] == [" Paris", " Kuala Lumpur"]
    # Not the means: theirs take in the context's last token too.
    assert found.pop("scores") == pytest.approx(expected.pop("scores"), abs=1e-3)
    assert found == expected
