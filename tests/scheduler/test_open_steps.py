"""Several steps at once: down a pipeline, or one ahead on a single device."""

import pytest

from tests.scheduler.simulation import Simulation, text
from tonnage.core.options import Speculation

AHEAD = {"async_scheduling": True, "feeds_tokens": True}


def open_spans(simulation):
    return [[(entry.start, entry.num_tokens) for entry in step.seqs] for step in simulation.queues.open]


@pytest.mark.parametrize("limits", [{"device_pages": 40}, {"device_pages": 8, "disk_pages": 40}])
def test_the_chunks_of_one_prompt_follow_each_other_down_the_pipe(limits):
    simulation = Simulation(stages=3, **limits)
    simulation.add(text(600))
    simulation.step()
    assert open_spans(simulation) == [[(64, 64)], [(128, 64)]]


def test_decoding_requests_are_dealt_out_among_the_stages():
    simulation = Simulation(40, stages=3)
    for topic in range(6):
        simulation.add(text(5, topic), 11)
    assert [len(step.seqs) for step in simulation.run()] == [6] + [2] * 30
    assert simulation.most_open == 3


def test_copies_of_a_prompt_wait_for_the_open_steps_that_compute_it():
    simulation = Simulation(30, stages=4)
    copies = [simulation.add(text(200), 3) for _ in range(3)]
    simulation.run()
    assert [simulation.computed[seq] for seq in copies] == [202, 10, 10]


def test_the_next_step_opens_before_its_token_is_known_and_none_follows_the_last():
    simulation = Simulation(8, **AHEAD)
    seq = simulation.add(text(31), 4)
    simulation.step()
    assert open_spans(simulation) == [[(31, 1)]]
    simulation.run()
    assert simulation.computed[seq] == 34


@pytest.mark.parametrize("limits", [{"async_scheduling": True}, AHEAD | {"speculation": Speculation(3, 2, 1)}])
def test_a_request_that_needs_its_token_on_the_host_does_not_split_the_batch(limits):
    simulation = Simulation(8, model=lambda position, digest: digest % 9973, **limits)
    simulation.add(text(5), 20)
    simulation.step()
    simulation.add(text(5, topic=1), 19)
    assert [len(step.seqs) for step in simulation.run()] == [2] * 19


def test_a_request_that_leaves_frees_its_pages_at_once_and_shares_none_that_were_open():
    simulation = Simulation(8, stages=3)
    first = simulation.add(text(250))
    simulation.step()
    simulation.finish(first)
    assert not simulation.queues.pool.device.held and len(simulation.queues.open) == 2
    second = simulation.add(text(250))
    simulation.run()
    assert second.cached_tokens == 64
