"""Finds whether the harness itself, and not the system, set the pace."""

from sglang_repro.harness.load.driver import Repeat

# Any machine has delays shorter than this.
NOTICEABLE_S = 0.1
# Python runs on one core at a time, so the harness is at its limit when it nearly fills one.
MOST_BUSY_SHARE, LEAST_DURATION_S = 0.7, 0.25
# Starting the first programs may take this share of a repeat, or this long.
MOST_RAMP_SHARE, LEAST_RAMP_S = 0.1, 0.5


def bottleneck(repeat: Repeat, in_flight: int) -> str | None:
    """Why the harness was the bottleneck, or None if it was not."""
    delays = [outcome.late_s for outcome in repeat.outcomes if outcome.late_s is not None]
    if late := [seconds for seconds in delays if seconds > NOTICEABLE_S]:
        return f"{len(late)} programs started up to {max(late):.1f} s late, with room for {in_flight} at once"
    if "client" not in repeat.seconds_in or repeat.interrupted or repeat.duration_s < LEAST_DURATION_S:
        return None
    if (share := max(repeat.cpu_s, repeat.seconds_in["client"]) / repeat.duration_s) > MOST_BUSY_SHARE:
        return f"it was busy for {min(share, 1):.0%} of the time"
    first = repeat.outcomes[:in_flight]
    ramp_s = max(outcome.started_at for outcome in first) - repeat.started_at
    if not delays and ramp_s > max(MOST_RAMP_SHARE * repeat.duration_s, LEAST_RAMP_S):
        return f"it took {ramp_s:.1f} s to start {len(first)} programs"
    return None
