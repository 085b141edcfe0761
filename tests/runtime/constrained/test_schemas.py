import json
from collections import Counter

import jsonschema
import openai
import pydantic
import pytest

import sglang_repro as sgl
from sglang_repro.protocol import SamplingParams
from tests.support.constraints import can_produce
from tests.support.servers import serving

FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Flag(pydantic.BaseModel):
    ok: bool


class Folder(pydantic.BaseModel, extra="forbid"):
    size: int = pydantic.Field(ge=0, le=99)
    inside: "Folder | None"


def under(schema, **settings):
    return {"json_schema": schema, "max_new_tokens": 200, "temperature": 0, **settings}


def test_an_object_closes_though_the_model_prefers_newlines(smollm2):
    prompt = "{" + "\n" * 40
    assert smollm2.generate(prompt, {"max_new_tokens": 1, "temperature": 0})["text"].isspace()
    before = smollm2.stats()["forward_passes"]
    result = smollm2.generate(prompt, under(FLAG))
    assert result["text"] in ('{"ok": true}', '{"ok": false}')
    assert smollm2.stats()["forward_passes"] - before < result["meta_info"]["completion_tokens"]


@pytest.mark.parametrize("way", ["append", "retokenize"])
def test_a_recursive_pydantic_model(either_model, way):
    @sgl.function
    def make(s, seed):
        s += "A folder:" + sgl.gen("folder", 1000, json_schema=Folder, seed=seed)

    with sgl.Engine(either_model, jump_tokens=way) as engine:
        states = make.run_batch([[seed] for seed in range(16)], backend=engine)
    folders = [Folder.model_validate_json(state["folder"]) for state in states]
    assert any(folder.inside for folder in folders)


def test_over_http_and_through_the_remote_back_ends(smollm2):
    @sgl.function
    def ask(s):
        s += sgl.user("Is it ok?") + sgl.assistant(sgl.gen("answer", json_schema=FLAG, return_logprob=True))

    expected = ask.run(backend=smollm2, temperature=0)
    with (
        serving(smollm2) as url,
        sgl.RuntimeEndpoint(url) as ours,
        sgl.OpenAI("m", base_url=f"{url}/v1") as api,
    ):
        states = [ask.run(backend=backend, temperature=0) for backend in (ours, api)]
        client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), expected.messages()[:1]
        parsed = client.chat.completions.parse(model="m", messages=messages, response_format=Flag)
        with pytest.raises(openai.BadRequestError, match="lookahead"):
            client.completions.create(model="m", prompt="a", stream=True, extra_body={"regex": "(?=a)"})
    assert isinstance(parsed.choices[0].message.parsed, Flag)
    assert [state["answer"] for state in states] == [expected["answer"]] * 2
    forced = [state.get_meta_info("answer")["output_token_forced"] for state in (expected, *states)]
    assert any(forced[0])
    assert forced[0] == forced[1] == forced[2]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not valid"),
        ("[]", "not an object"),
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, "not"),
        ({"type": "string", "format": "json-pointer"}, "json-pointer"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf .* use anyOf"),
        ({"const": 2**53 + 1}, "9007199254740993 .* make it a string"),
        ({"enum": [1, {"a": [-(2**60)]}]}, "written exactly"),
        ({"const": 0.9762496122959341}, "written exactly"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"description": "x" * 300_000}, "the limit is 262144"),
        ("[" * 100_000, "not valid"),
        ({"enum": {1, 2}}, "JSON text, a dict or a Pydantic model"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_cause(tiny_engine, schema, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_engine.generate("a", under(schema))


def test_a_format_outside_the_standard_is_a_note_but_for_a_version_of_uuid(tiny_engine):
    class Upload(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        key: pydantic.SecretStr = pydantic.Field(max_length=3)
        size: str = pydantic.Field(pattern="^[1-9]$", json_schema_extra={"format": "int64"})

    assert Upload.model_validate_json(tiny_engine.generate("a", under(Upload))["text"]).id.version == 4


def test_real_schemas(request, data_dir, smollm2, record_property):
    """`--schema-outputs 200` has the real model write under each of them."""
    folder, counts, accepted = data_dir / "jsonschemabench", Counter(), []
    for path in sorted(path for path in folder.glob("*/*.json") if path.parent.name != "maskbench"):
        counts["schemas"] += 1
        try:
            smollm2.inputs.decoding.compiler.compile(SamplingParams(json_schema=path.read_text())).result()
            accepted.append(json.loads(path.read_text()))
        except ValueError:
            counts["refused"] += 1
    for path in sorted(folder.glob("maskbench/*.json")):
        case = json.loads(path.read_text())
        compiled = smollm2.inputs.decoding.compiler.compile(
            SamplingParams.from_dict({"json_schema": case["schema"]})
        )
        for test in [] if compiled.exception() else case["tests"]:
            is_produced = can_produce(compiled.result(), json.dumps(test["data"], ensure_ascii=False))
            counts[
                f"{'valid' if test['valid'] else 'invalid'}, {'allowed' if is_produced else 'barred'}"
            ] += 1

    wanted = request.config.getoption("--schema-outputs")
    schemas = accepted[:: max(1, len(accepted) // wanted)][:wanted]
    sampling = [under(schema, max_new_tokens=300 if wanted > 20 else 60) for schema in schemas]
    for schema, result in zip(
        schemas, smollm2.generate(["An example, as JSON:\n"] * len(schemas), sampling), strict=True
    ):
        counts[f"ended by {result['meta_info']['finish_reason']['type']}"] += 1
        if result["meta_info"]["finish_reason"]["type"] == "stop":
            validator = jsonschema.validators.validator_for(schema)
            validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(result["text"]))
    record_property("counts", dict(counts))
    assert len(accepted) >= 0.85 * counts["schemas"]
    assert counts["invalid, allowed"] == 0 < counts["invalid, barred"]
    assert counts["valid, allowed"] > 10 * counts["valid, barred"]
    assert counts["ended by stop"]
