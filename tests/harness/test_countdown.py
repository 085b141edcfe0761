from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.sweep.progress import Countdown


def config(system, repeats=3, time_cap=None):
    return RunConfig(system={"name": system}, repeats=repeats, time_cap=time_cap)


def test_each_cell_counts_at_its_own_pace_and_a_guess_is_called_one(tmp_path, capsys):
    fast, slow, later = (tmp_path / name for name in ("fast", "slow", "later"))
    countdown = Countdown({fast: config("sglang"), slow: config("lmql"), later: config("sglang")})
    countdown.announce(fast)
    countdown.record(fast, 2)
    countdown.announce(slow)
    countdown.record(slow, 295)
    countdown.announce(fast)
    countdown.close(slow)
    countdown.close(later)
    countdown.announce(fast)
    assert capsys.readouterr().err.splitlines() == [
        "cell 1 of 3, round 1 of 3: fast (time left not known yet)",
        "cell 2 of 3, round 1 of 3: slow (about 16 s left, guessing for 2 not yet run)",
        "cell 1 of 3, round 2 of 3: fast (about 10 min left, guessing for 1 not yet run)",
        "cell 1 of 3, round 2 of 3: fast (about 4 s left)",
    ]


def test_rounds_that_a_time_cap_will_not_allow_are_not_counted(tmp_path, capsys):
    countdown = Countdown({tmp_path: config("sglang", repeats=100, time_cap=35)})
    countdown.record(tmp_path, 10)
    countdown.announce(tmp_path)
    assert "(about 20 s left)" in capsys.readouterr().err
