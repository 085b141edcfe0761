import pytest

import sglang_repro as sgl
from sglang_repro.protocol import Busy, GenerateRequest, Generation, SamplingParams, SessionTurn, Usage
from sglang_repro.runtime.features import sessions
from tests.support.checkpoints import sentencepiece_tokenizer, write_adapter, write_checkpoint
from tests.support.engines import assert_nothing_held, assert_same_results, greedy


def say(engine, text, session=None, rid=None, **options):
    params = session and {"id": session, "rid": rid}
    return engine.generate(text, greedy(5), session_params=params, return_logprob=True, **options)


def test_turns_and_branches_answer_as_the_whole_text_would(smollm2):
    session, start = smollm2.open_session(1000), "The capital of France is"
    first = say(smollm2, start, session)
    second = say(smollm2, " And of Peru?", session)
    branch = say(smollm2, " And of Ja", session, first["meta_info"]["id"])
    last = say(smollm2, "", session)
    assert second["meta_info"]["cached_tokens"] >= first["meta_info"]["prompt_tokens"] + 4
    start += first["text"]
    wholes = [start + " And of Peru?", start + " And of Ja", start + " And of Ja" + branch["text"]]
    assert_same_results([second, branch, last], say(smollm2, wholes))
    assert_nothing_held(smollm2)  # Though it is still open.
    smollm2.close_session(session)


def test_turns_of_token_ids_and_streamed_turns(tiny_engine):
    session = tiny_engine.open_session()
    *updates, first = say(tiny_engine, None, session, input_ids=[5, 6, 7], stream=True)
    assert all(one["meta_info"]["id"] == first["meta_info"]["id"] for one in updates)
    second = say(tiny_engine, None, session, input_ids=[8])
    assert_same_results([second], [say(tiny_engine, None, input_ids=[5, 6, 7, *first["output_ids"], 8])])


def test_a_reply_is_in_its_session_before_anyone_hears_of_it(tiny_engine):
    turn = SessionTurn(tiny_engine.open_session())
    request, lengths = GenerateRequest((5, 6), SamplingParams.from_dict(greedy(1)), session=turn), []
    for _ in range(30):
        lengths.append(tiny_engine.submit_generate(request).result().usage.prompt_tokens)
    assert lengths == list(range(2, 90, 3))


def test_a_refused_turn_changes_nothing_and_sessions_stay_apart(tiny_engine):
    ours, other = tiny_engine.open_session(session_id="ours"), tiny_engine.open_session()
    first = say(tiny_engine, None, ours, input_ids=[5])
    for params, problem in [
        ({"id": other, "rid": first["meta_info"]["id"]}, "no finished reply"),
        ({"id": "unknown"}, "no session 'unknown'"),
        ({"id": ["ours"]}, "no session"),
        ({"id": ours, "replace": True}, "replace is not implemented"),
        ({"id": ours, "rids": 1}, "rids"),
        (ours, "must be a dict"),
    ]:
        with pytest.raises(ValueError, match=problem):
            tiny_engine.generate("a", greedy(1), session_params=params)
    with pytest.raises(ValueError, match="too long"):
        say(tiny_engine, None, ours, input_ids=[5] * 4091)
    with pytest.raises(ValueError, match="open already"):
        tiny_engine.open_session(session_id="ours")
    assert say(tiny_engine, None, ours, input_ids=[5])["meta_info"]["prompt_tokens"] == 7
    tiny_engine.close_session(ours)
    for use in (lambda: say(tiny_engine, "a", ours), lambda: tiny_engine.close_session(ours)):
        with pytest.raises(ValueError, match="no session 'ours'"):
            use()


def test_only_an_idle_session_expires_and_newcomers_wait(tiny_engine):
    now = [0.0]
    tiny_engine._sessions = sessions.Sessions(tiny_engine.tokenizer, lambda: now[0])
    forgotten, used = (tiny_engine.open_session() for _ in range(2))
    now[0] += 0.6 * sessions.IDLE_S
    say(tiny_engine, "a", used)
    now[0] += 0.6 * sessions.IDLE_S
    with pytest.raises(ValueError, match="has expired"):
        say(tiny_engine, "a", forgotten)
    for _ in range(sessions.MAX_SESSIONS - 1):
        tiny_engine.open_session()
    with pytest.raises(Busy):
        tiny_engine.open_session()
    assert say(tiny_engine, "a", used)["output_ids"]


def test_a_history_is_stored_once_and_branch_points_go_before_newcomers(tiny_engine, monkeypatch):
    kept = sessions.Sessions(tiny_engine.tokenizer, lambda: 0)

    def turn(name, text, rid=None):
        request = GenerateRequest(text, session=SessionTurn(name, rid))
        whole, reply = kept.continued(request, request.session)
        reply.set_result(Generation("!", "stop", Usage()))
        return reply.id, len(whole.prompt)

    names = [kept.open(None) for _ in range(50)]
    firsts = [turn(name, str(number % 10) * 30_000)[0] for number, name in enumerate(names)]
    for _ in range(50):
        lengths = {turn(name, "more")[1] for name in names}
    assert lengths == {30_000 + 50 * 5}
    assert sum(one.size for one in kept._open.values()) < 50 * 70_000

    monkeypatch.setattr(sessions, "ALL_BYTES", 50 * 30_000)
    with pytest.raises(Busy):
        turn(kept.open(None), "new")
    assert {turn(name, "")[1] for name in names} == {30_000 + 50 * 5 + 1}
    with pytest.raises(ValueError, match="no longer"):
        turn(names[0], "", firsts[0])


def test_the_salt_stays_with_the_history_and_another_is_refused(tiny_engine):
    session = tiny_engine.open_session()
    first = say(tiny_engine, "The quick brown fox", session, cache_salt="a")
    assert say(tiny_engine, " and", session)["meta_info"]["cached_tokens"] > 0
    assert say(tiny_engine, "The quick brown fox")["meta_info"]["cached_tokens"] == 0
    for use in (
        lambda: say(tiny_engine, "", session, cache_salt="b"),
        lambda: say(tiny_engine, "", session, first["meta_info"]["id"], cache_salt="b"),
        lambda: say(tiny_engine, "", session, logprob_start_len=0),
        lambda: tiny_engine.close_session(session, "b"),
    ):
        with pytest.raises(ValueError, match="cache_salt"):
            use()
    assert say(tiny_engine, "", session, logprob_start_len=0, cache_salt="a")
    tiny_engine.close_session(session)


def test_the_adapter_stays_with_the_history(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)
    with sgl.Engine(tiny_model, lora_paths={"sql": str(tmp_path)}) as engine:
        session = engine.open_session()
        first = say(engine, None, session, input_ids=[5], lora_path="sql")
        whole = say(engine, None, input_ids=[5, *first["output_ids"], 6], lora_path="sql")
        assert_same_results([say(engine, None, session, input_ids=[6])], [whole])


def test_a_second_turn_at_once_is_refused_but_samples_and_branches_are_not(tiny_engine):
    session = tiny_engine.open_session()
    samples = tiny_engine.generate("a", greedy(1, n=2), session_params={"id": session})
    unread = say(tiny_engine, "b", session, stream=True)
    with pytest.raises(ValueError, match="has a turn running"):
        say(tiny_engine, "c", session)
    assert len(say(tiny_engine, ["c", "d"], session, samples[0]["meta_info"]["id"])) == 2
    del unread
    with pytest.raises(ValueError, match="has a turn running"):
        say(tiny_engine, ["c", "d"], session)
    assert say(tiny_engine, "c", session)["output_ids"]


def test_text_after_ids_gains_no_space_and_the_first_turn_decides_on_bos(tmp_path):
    with sgl.Engine(write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer)) as engine:

        def prompt_of(session, prompt, **fields):
            request = GenerateRequest(prompt, SamplingParams(0), session=SessionTurn(session), **fields)
            return engine.tokenizer.decode(engine.submit_generate(request).result().prompt_ids, specials=True)

        in_ids, in_text = engine.open_session(), engine.open_session()
        for turn in (tuple(engine.tokenizer.encode("It is")), " Red", "."):
            whole = prompt_of(in_ids, turn)
        assert whole == "<s> It is Red."
        assert prompt_of(in_text, "It", add_special_tokens=False) + prompt_of(in_text, " is") == "ItIt is"
