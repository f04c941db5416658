"""Whatever arrives, leaves or breaks, on whatever pool: steps read the right pages, and every sequence ends."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.scheduler.simulation import Simulation, text
from tonnage.core.options import Speculation
from tonnage.core.sequences import Adapter, PlacedImage
from tonnage.core.sizes import ceil_div
from tonnage.spec.kv_layout import PAGE_TOKENS, pages_at_most

pytestmark = pytest.mark.slow

CONTEXT = 640
# For a longer search, with new seeds: TONNAGE_TEST_HISTORIES=2000
HISTORIES = int(os.environ.get("TONNAGE_TEST_HISTORIES", 0))


@st.composite
def simulations(draw):
    """Any layout that the planner could give, down to tiers that hold one context and one page."""
    windows = draw(st.lists(st.sampled_from([None, None, 1, 32, 33, 34, 70, 300]), min_size=1, max_size=3))
    chunk, state = draw(st.sampled_from([64, 7, 32, 100, 256, 512])), draw(st.sampled_from([0, 0, 0, 1, 3, 9]))
    sequences = min(chunk, draw(st.sampled_from([8, 1, 3])))
    bidirectional = min(draw(st.sampled_from([0, 40, 300])), chunk - sequences + 1)
    context_pages = state + sum(pages_at_most(window, CONTEXT, chunk) for window in windows)
    least = min(context_pages, state + len(windows) * ceil_div(256 + bidirectional, PAGE_TOKENS))
    device = least + draw(st.sampled_from([0, 0, 1, 5, 30]))
    lower = (context_pages + 1 - device if device < context_pages else 0) + draw(st.sampled_from([0, 1, 8, 60, 200]))
    host = draw(st.sampled_from([0, lower // 2, lower]))
    return Simulation(
        device,
        windows=windows,
        host_pages=host,
        disk_pages=lower - host,
        chunk_tokens=chunk,
        max_sequences=sequences,
        bidirectional_tokens=bidirectional,
        prefix_caching=draw(st.sampled_from([True, True, False])),
        long_prefill_tokens=draw(st.sampled_from([0, 0, 5, 40])),
        state_pages=state,
        adapter_slots=draw(st.integers(1, 2)),
        speculation=draw(st.sampled_from([None, Speculation(3, 2, 1), Speculation(40, 4, 2)])),
        **draw(
            st.sampled_from(
                [
                    {},
                    {"async_scheduling": True, "feeds_tokens": True},
                    {"async_scheduling": True},
                    {"stages": 2},
                    {"stages": 4},
                ]
            )
        ),
    )


lengths = st.one_of(st.integers(1, CONTEXT), st.sampled_from([31, 32, 33, 64, 120, 225, 256, 257, 500, CONTEXT]))


class Histories(RuleBasedStateMachine):
    simulation = None

    @initialize(simulation=simulations())
    def start(self, simulation):
        self.simulation, self.added = simulation, []

    @rule(
        length=lengths,
        shared=lengths,
        topic=st.integers(0, 2),
        max_tokens=st.sampled_from([0, 1, 5, 40, 90]),
        scored=st.sampled_from([False, False, True]),
        priority=st.sampled_from([0, 0, -1, 1]),
        salt=st.sampled_from([None, None, "a"]),
        penalty=st.sampled_from([0, 0, 0, 1]),
        adapter=st.sampled_from([None, None, None, *(Adapter("", name) for name in (b"a", b"b", b"c"))]),
        copies=st.integers(1, 3),
    )
    def add(self, length, shared, topic, max_tokens, scored, priority, salt, penalty, adapter, copies):
        prompt = text(min(shared, length)) + text(length, topic)[shared:]
        size = self.simulation.limits.bidirectional_tokens
        starts = range(topic * 20, length - size + 1, size + 13) if size and topic < 2 else ()
        images = [PlacedImage(b"", b"", at, at + size, bidirectional=((at, at + size),)) for at in starts]
        for _ in range(copies):
            settings = {
                "scored": scored,
                "priority": priority,
                "cache_salt": salt,
                "penalty": penalty,
                "adapter": adapter,
                "images": images,
            }
            self.added.append(self.simulation.add(prompt, min(max_tokens, CONTEXT - length), **settings))

    @precondition(lambda self: self.added)
    @rule(which=st.integers(0, 99))
    def add_next_turn(self, which):
        prompt = [*self.added[which % len(self.added)].tokens, 7][: CONTEXT - 10]
        self.added.append(self.simulation.add(prompt, 10))

    @precondition(lambda self: self.simulation.live)
    @rule(which=st.integers(0, 99))
    def abort(self, which):
        self.simulation.finish(self.simulation.live[which % len(self.simulation.live)])

    @rule(count=st.sampled_from([1, 3, 20]), spilled_ns=st.sampled_from([1, 1000, 4000]))
    def step(self, count, spilled_ns):
        for _ in range(count):
            self.simulation.step(nanoseconds=lambda step: spilled_ns if step.spilled else 1000)

    @rule(count=st.integers(1, 8), every=st.integers(1, 4), inward=st.booleans())
    def lose_pages(self, count, every, inward):
        for _ in range(count):
            self.simulation.step(loses=lambda move: move.inward == inward and move.tier_slot % every == 0)

    @rule()
    def break_a_pass(self):
        self.simulation.step(breaks=True)

    def teardown(self):
        if self.simulation:
            for _ in range(self.simulation.limits.open_steps):  # the faults that are still on their way
                self.simulation.step()
            failed = list(self.simulation.failed)
            self.simulation.run()
            assert self.simulation.failed == failed


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=HISTORIES or 200,
    stateful_step_count=30,
    derandomize=not HISTORIES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
