"""Stands between a scheduler and its two policies: tells them what happens, and checks what they answer."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from sglang_repro.runtime.policies.base import Policy, SchedulePolicy
from sglang_repro.runtime.scheduling.scheduler import Hook, Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class PolicyHooks:
    """A class that has only `priority` and the like, and inherits nothing, is a policy that hears nothing."""

    def __init__(self, schedule: SchedulePolicy, eviction: object) -> None:
        self.priority: Callable[[TokenSequence, int], Any] = schedule.priority
        self._preempter = schedule if isinstance(schedule, SchedulePolicy) else SchedulePolicy()
        self._listeners = [policy for policy in (schedule, eviction) if isinstance(policy, Policy)]
        self._is_fresh = True

    def attach(self, scheduler: Scheduler) -> None:
        for policy in self._listeners:
            object.__setattr__(policy, "_run_by", scheduler)  # It may be a frozen dataclass.

    def reset(self) -> None:
        """`on_reset` is put off until the next event, so that an error in it has a call to fail."""
        self._is_fresh = True

    def tell(self, hook: Hook, subject: TokenSequence | str) -> None:
        """An error about one sequence is left with it, for the core to fail its call alone."""
        if self._is_fresh:
            for policy in self._listeners:
                policy.on_reset()
            self._is_fresh = False
        for policy in self._listeners:
            try:
                getattr(policy, hook)(subject)
            except (Exception, SystemExit) as error:
                if isinstance(subject, str):
                    raise
                logging.getLogger(__name__).exception("A policy's %s failed, and with it one call.", hook)
                subject.policy_error = subject.policy_error or error

    def victim(self, running: Sequence[TokenSequence]) -> TokenSequence:
        if (victim := self._preempter.victim(running)) not in running:
            name = type(self._preempter).__name__
            raise ValueError(f"{name}.victim must return one of the running sequences, not {victim!r}")
        return victim
