"""Recurrent states: where snapshots are taken, what they save and cost, and how drafts are taken back."""

import pytest

from tests.scheduler.simulation import Simulation, text
from tests.scheduler.test_drafts import NGRAM, copying
from tonnage.scheduler.pages import DEVICE, STATE_GROUP

STATE_PAGES = 4
SCHEDULES = [{}, {"async_scheduling": True, "feeds_tokens": True}, {"stages": 3}]


def hybrid(device_pages=400, **limits):
    return Simulation(device_pages, **{"state_pages": STATE_PAGES, "chunk_tokens": 512, **limits})


def finished(simulation, prompt, max_tokens=1, **faults):
    seq = simulation.add(prompt, max_tokens)
    simulation.run(**faults)
    return seq


def snapshots(simulation):
    return sum(page.group == STATE_GROUP for page in simulation.queues.pool.index.values()) / STATE_PAGES


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_next_turn_starts_at_the_end_of_the_answer_or_if_that_is_rewritten_of_the_prompt(schedule):
    simulation = hybrid(**schedule)
    first = finished(simulation, text(4096), 200)
    assert finished(simulation, [*first.tokens, *text(20, topic=9)]).cached_tokens == 4288
    assert finished(simulation, text(4090) + text(50, topic=9)).cached_tokens == 4064


@pytest.mark.parametrize(
    ("length", "chunks"),
    [(70, [70]), (300, [256, 44]), (560, [512, 48]), (700, [512, 160, 28]), (1024, [512, 480, 32])],
)
def test_a_prefill_takes_at_most_one_more_step_and_none_for_a_few_tokens(length, chunks):
    simulation = hybrid()
    simulation.add(text(length))
    assert [step.seqs[0].num_tokens for step in simulation.run()] == chunks


def test_a_next_turn_is_not_cut_where_it_leaves_the_last():
    simulation = hybrid()
    finished(simulation, text(590))
    simulation.add(text(585) + text(200, topic=9))
    assert [(step.seqs[0].start, step.seqs[0].num_tokens) for step in simulation.run()] == [(512, 256), (768, 17)]


@pytest.mark.parametrize(("new", "chunks"), [(200, [208]), (400, [384, 24])])
def test_a_short_turn_that_keeps_the_answer_takes_one_step(new, chunks):
    simulation = hybrid()
    first = finished(simulation, text(4096), 200)
    simulation.add([*first.tokens, *text(new, topic=9)])
    assert [step.seqs[0].num_tokens for step in simulation.run()] == chunks


@pytest.mark.slow
def test_snapshots_are_sparse_and_a_change_in_the_middle_loses_less_than_an_interval():
    simulation = hybrid(state_pages=16, chunk_tokens=500)
    finished(simulation, text(8000), 500)
    assert snapshots(simulation) * STATE_PAGES == 16 * 5  # three intervals, the prompt and the answer
    assert 5000 - 2048 - 500 < finished(simulation, text(5000) + text(99, topic=9)).cached_tokens < 5000


def test_conversations_in_turn_share_a_system_prompt_from_the_third():
    simulation = hybrid(state_pages=16)
    seqs = [finished(simulation, text(1000) + text(300, topic)) for topic in range(5, 9)]
    assert [seq.cached_tokens for seq in seqs] == [0, 0, 992, 992]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_conversations_that_arrive_together_compute_their_system_prompt_once(schedule):
    simulation = hybrid(state_pages=16, **schedule)
    seqs = [simulation.add(text(1000) + text(300, topic)) for topic in range(5, 9)]
    simulation.run()
    assert [simulation.computed[seq] for seq in seqs] == [1300, 308, 308, 308]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("pool", [{}, {"device_pages": 8 + STATE_PAGES, "disk_pages": 60}])
def test_copies_of_a_prompt_compute_it_once(schedule, pool):
    simulation = hybrid(**schedule, **pool)
    copies = [simulation.add(text(400), 3) for _ in range(4)]
    simulation.run()
    assert simulation.computed[copies[0]] == 402 and all(simulation.computed[seq] <= 50 for seq in copies[1:])


def test_a_conversation_outlasts_the_pages_that_its_turns_computed_again():
    simulation = hybrid(40)
    finished(simulation, text(300))  # its snapshot is at 256, and its KV goes on to 288
    finished(simulation, text(300, topic=1))
    finished(simulation, text(500))
    finished(simulation, text(150, topic=2))
    assert finished(simulation, text(520)).cached_tokens == 480


@pytest.mark.parametrize("tier", ["host_pages", "disk_pages"])
@pytest.mark.parametrize("length", [200, 900])
def test_a_snapshot_comes_back_from_a_lower_tier_to_the_smallest_pool(tier, length):
    simulation = hybrid(8 + STATE_PAGES, **{tier: 80})
    finished(simulation, text(length))
    finished(simulation, text(250, topic=1))
    assert finished(simulation, text(length + 9)).cached_tokens > length - 100
    assert any(move.page.group == STATE_GROUP and move.inward and move.tier != DEVICE for move in simulation.moves)


@pytest.mark.parametrize("inward", [True, False])
def test_a_snapshot_that_the_disk_lost_is_computed_again(inward):
    def loses(move):
        return move.page.group == STATE_GROUP and move.inward == inward

    simulation = hybrid(8 + STATE_PAGES, disk_pages=80, stages=2)
    seqs = [finished(simulation, prompt, loses=loses) for prompt in (text(200), text(250, topic=1), text(210))]
    assert not simulation.failed and seqs[-1].cached_tokens == 0


@pytest.mark.parametrize("caching", [True, False])
def test_a_preempted_request_resumes_from_a_snapshot(caching):
    simulation = hybrid(30, disk_pages=60, prefix_caching=caching)
    simulation.add(text(200), 300)
    second = simulation.add(text(200, topic=1), 300)
    simulation.run()
    assert simulation.queues.preemptions == 1 and simulation.computed[second] <= 499 + 32 * STATE_PAGES
    assert bool(simulation.queues.pool.index) == caching


def test_rolling_snapshots_do_not_push_one_another_to_the_disk_at_every_page():
    simulation = hybrid(150, state_pages=16, disk_pages=400)
    for topic in range(4):
        simulation.add(text(10, topic), 600)
    simulation.run()
    assert sum(not move.inward for move in simulation.moves) <= 4 * 2 * 16


def test_a_request_that_is_not_to_be_cached_leaves_no_snapshot():
    simulation = hybrid()
    seq = simulation.add(text(300), 200)
    while seq.computed < 400:
        simulation.step()
    assert snapshots(simulation) == 2
    simulation.scheduler.finish(seq, cache=False)
    assert not simulation.queues.pool.index


@pytest.mark.parametrize("pool", [{}, {"device_pages": 8 + 2 * STATE_PAGES, "disk_pages": 60}])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_copy_takes_a_third_of_the_steps_and_rejected_drafts_are_taken_back(pool, stages):
    simulation = hybrid(speculation=NGRAM, model=copying(400), stages=stages, **pool)
    first = simulation.add(text(400), 300)
    assert len(simulation.run()) < 300 / 3
    drafted = simulation.scheduler.drafted
    assert 0 < drafted.accepted_tokens < drafted.tokens
    assert finished(simulation, [*first.tokens, 5]).cached_tokens >= 672 - 32 * STATE_PAGES


def test_there_are_no_drafts_without_room_for_a_backup():
    simulation = hybrid(4 + STATE_PAGES, speculation=NGRAM, model=copying(8))
    simulation.add(text(8), 60)
    assert len(simulation.run()) == 60
