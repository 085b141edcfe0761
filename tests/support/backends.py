"""A back end with no model, for tests of the language and the harness that script replies or faults."""

import queue
from concurrent.futures import Future

from sglang_repro.protocol import Clock, Generation, OptionScore, Scores, TokenLogprob, Usage, finished


def generation(text, usage=Usage()):  # noqa: B008
    return Generation(text, "length", usage)


def scores(*logprobs):
    return Scores(tuple(OptionScore(1, tuple(TokenLogprob(0, p) for p in one)) for one in logprobs), Usage())


class ScriptedBackend:
    """Answers at once through `answer`. Without that, a test ends the calls in `pending` itself."""

    def __init__(self, answer=None):
        self.clock = Clock()
        self.answer = answer
        self.requests = []
        self.hints = []
        self.pending = queue.SimpleQueue()

    def submit_generate(self, request, on_progress=None):
        self.requests.append(request)
        self.on_progress = on_progress
        future = Future()
        if self.answer:
            future.set_result(self.answer(request))
        else:
            self.pending.put(future)
        return future

    submit_score = submit_generate

    def submit_hint(self, prefix, visuals=()):
        self.hints.append(prefix)
        return finished()

    def render_chat(self, messages, *, add_generation_prompt):
        turns = "".join(f"<{message['role']}>{message['content']}</>" for message in messages)
        return turns + "<assistant>" * add_generation_prompt

    def flush_cache(self):
        pass

    def stats(self):
        return {}

    timings = stats
