"""The real scheduler under a stand-in model, whose KV or state at a position is the whole prefix up to it."""

from collections import Counter

from sglang_repro.inputs.layer_cache import DENSE
from sglang_repro.protocol import Clock, Origin, SamplingParams
from sglang_repro.runtime.options import STEP_TOKENS, EngineOptions
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE
from sglang_repro.runtime.scheduling.sequence import TokenSequence


def next_token(prefix):
    return (sum(prefix) + len(prefix)) % 3


def all_nodes(node):
    nodes = list(node.children.values())
    for one in nodes:
        nodes += one.children.values()
    return nodes


def trie_size(sequences):
    return len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)})


class StepClock(Clock):
    """A step takes a second."""

    time = 0

    def now(self):
        return self.time


class Simulation:
    def __init__(self, kv_tokens, layout=DENSE, **settings):
        self.clock, self.layout, self.places, self.states = StepClock(), layout, {}, {}
        self.scheduler = EngineOptions(**settings).scheduler_factory()(kv_tokens, "cpu", self.clock, layout)
        self.step_tokens = settings.get("step_tokens", STEP_TOKENS["cpu"])
        self.memory, self.host, self.table = {}, {}, {}
        self.live = []
        self.finished = []
        self.targets_read = Counter()

    def add(self, prompt, outputs=1, targets=None, **origin):
        sequence = TokenSequence(prompt, SamplingParams(outputs, temperature=0), targets)
        sequence.origin = Origin(**origin)
        self.scheduler.add(sequence)
        self.live.append(sequence)
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        assert sequence.policy_error is None
        if sequence in self.live:
            self.live.remove(sequence)

    def step(self):
        step = self.scheduler.schedule()
        assert bool(step) == bool(self.live)
        assert sum(len(chunk.tokens) for chunk in step.values()) <= self.step_tokens
        self.clock.time += 1
        for move in (move for chunk in step.values() for move in chunk.moves):
            self.move(move)
        assert len({chunk.table_row for chunk in step.values()}) == len(step)
        for chunk in step.values():
            assert self.table.get(chunk.table_row, [])[: chunk.unchanged] == list(
                chunk.slots[: chunk.unchanged]
            )
            self.table[chunk.table_row] = list(chunk.slots)
        writes = [
            (chunk.slots[at], tuple(sequence.tokens[: at + 1]))
            for sequence, chunk in step.items()
            for at in range(chunk.write_from, chunk.end)
        ]
        # A token that is computed again for its window's sake may be so by two sequences at once.
        distinct = set(writes) if self.layout.window else writes
        assert len(dict(writes)) == len(distinct), "two rows write one slot"
        self.memory.update(writes)
        self.memory.update(
            (place, (prefix,)) for slot, prefix in writes for place in self.places.get(slot, ())
        )

        for sequence, chunk in step.items():
            assert chunk.tokens == sequence.tokens[chunk.start : chunk.end]
            tokens, read = tuple(sequence.tokens), [self.memory[slot] for slot in chunk.slots]
            assert read == [tokens[: at + 1] for at in range(len(read))], "it reads another prefix's KV"
            self.run_other_layers(sequence, chunk)
            for one in chunk.sampler_inputs:
                assert chunk.start <= one.position < chunk.end
                if one.sampling:
                    sequence.tokens.append(next_token(sequence.tokens))
                else:
                    self.targets_read[sequence, one.position] += 1
            drew = any(one.sampling for one in chunk.sampler_inputs)
            if not sequence.outputs_left and (drew or not sequence.uncomputed):
                self.cancel(sequence)
                self.finished.append(sequence)
        self.check_slots()
        return step

    def move(self, move):
        if move.kind == "place_windows":
            self.places |= {slot: move.target[at :: len(move.source)] for at, slot in enumerate(move.source)}
        elif move.kind == "save_state":
            self.memory |= dict.fromkeys(move.target, ("state", self.states[move.source[0]]))
        elif move.kind == "load_state":
            ((_, self.states[move.target[0]]),) = {self.memory[slot] for slot in move.source}
        else:
            source, target = (self.memory, self.host) if move.kind == "to_host" else (self.host, self.memory)
            target.update(zip(move.target, [source[slot] for slot in move.source], strict=True))

    def run_other_layers(self, sequence, chunk):
        tokens, start = tuple(sequence.tokens), chunk.start
        for at in range(max(start - self.layout.window + 1, 0), chunk.end) if self.layout.window else ():
            read = {self.memory[place] for place in self.places[chunk.slots[at]]}
            assert read == {(tokens[: at + 1],)}, "its window has lost a key"
        for end, read, write in chunk.state_runs:
            assert (() if read == NO_STATE else self.states[read]) == tokens[:start], "it reads another state"
            assert start < end
            self.states[write], start = tokens[:end], end
        assert start == chunk.end or not self.layout.state_bytes

    def run(self):
        while self.live:
            self.step()

    def check_slots(self):
        """Every slot is free, in one node, or one running sequence's own; pins match a recount."""
        index = self.scheduler.index
        nodes = all_nodes(index.root)
        running = list(self.scheduler.running)
        taken = [slot for node in nodes for slot in node.slots]
        taken += [slot for sequence in running for slot in sequence.slots[sequence.node.depth :]]
        if resumption := self.scheduler.resumption:
            assert set(resumption.store.kept) <= set(nodes)
            states = [slot for checkpoint in resumption.store.kept.values() for slot in checkpoint.state]
            groups = getattr(index.pool, "_places", ())
            placed = [slot for slot in taken if groups and index.pool._is_placed[slot]]
            places = {slot: [group[slot] for group in groups] for slot in placed}
            read = {slot for one in running for slot in one.slots[resumption._running[one].window_from :]}
            idle = [place for slot in places.keys() - read for place in places[slot]]
            assert index.pool.reclaimable == len(states) + len(idle)
            taken += [*states, *(place for own in places.values() for place in own)]
        assert len(set(taken)) == len(taken) == index.pool.capacity - index.pool.free_tokens
        ends = [sequence.node for sequence in running] + [
            node for node, _ in self.scheduler.timed_pins._held.values()
        ]
        pins = Counter(node for end in ends for node in end.lineage())
        assert {node: node.pins for node in nodes if node.pins} == pins
        assert index.evictable_tokens == sum([len(node.keys) for node in nodes if not node.pins])
