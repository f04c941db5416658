import pytest

from tests.scheduler.simulation import Simulation, text
from tonnage.core.sequences import Adapter, PlacedImage
from tonnage.scheduler.pages import DEVICE, DISK, HOST

TIERS = [{"host_pages": 60}, {"disk_pages": 60}, {"host_pages": 2, "disk_pages": 60}]


def spans(step):
    return [(entry.start, entry.num_tokens) for entry in step.seqs]


def test_a_prompt_is_cut_into_chunks_around_the_tokens_of_running_requests():
    simulation = Simulation(20)
    simulation.add(text(10), 4)
    simulation.add(text(150, topic=1))
    assert [spans(step) for step in simulation.run()] == [
        [(0, 10), (0, 54)],
        [(10, 1), (54, 63)],
        [(11, 1), (117, 33)],
        [(12, 1)],
    ]


def first_token_steps(simulation, seqs):
    """Runs to the end. Returns the step in which each sequence finished its prompt."""
    steps = simulation.run()
    ends = {
        (entry.seq, entry.start + entry.num_tokens): index for index, step in enumerate(steps) for entry in step.seqs
    }
    return [ends[seq, len(seq.input.prompt)] for seq in seqs]


def test_a_short_request_starts_and_decodes_during_long_prompts_which_use_the_rest_of_each_step():
    simulation = Simulation(100)
    for topic in range(3):
        simulation.add(text(900, topic))
    simulation.step()
    simulation.add(text(10, topic=3), 3)
    assert [spans(simulation.step()) for _ in range(4)] == [
        [(64, 54), (0, 10)],
        [(118, 63), (10, 1)],
        [(181, 63), (11, 1)],
        [(244, 64)],
    ]


def test_a_long_prompt_that_is_nearly_all_cached_counts_as_short():
    simulation = Simulation(100)
    simulation.add(text(800))
    simulation.run()
    seqs = [simulation.add(text(900, topic=1)), simulation.add(text(810))]
    assert first_token_steps(simulation, seqs) == [14, 0]


def test_a_long_prompt_keeps_half_of_each_step_under_a_stream_of_short_ones():
    simulation = Simulation(100, max_sequences=64)
    long = simulation.add(text(640))
    for _ in range(20):
        for _ in range(8):
            simulation.add(text(8, topic=1))
        simulation.step()
    assert long not in simulation.live


@pytest.mark.parametrize(
    ("length", "priority", "expected"), [(640, 0, [8, 18]), (640, -1, [18, 10]), (128, 0, [10, 3]), (8, 1, [8, 9])]
)
def test_a_later_prompt_passes_if_it_is_more_urgent_or_much_shorter(length, priority, expected):
    simulation = Simulation(100)
    first = simulation.add(text(640))
    simulation.step()
    assert first_token_steps(simulation, [first, simulation.add(text(length, topic=1), priority=priority)]) == expected


def test_the_threshold_caps_each_prompt_unless_it_is_alone():
    simulation = Simulation(100, long_prefill_tokens=20)
    simulation.add(text(640))
    assert spans(simulation.step()) == [(0, 64)]
    simulation.add(text(640, topic=1))
    assert spans(simulation.step()) == [(64, 20), (0, 20)]


def test_no_prompt_starts_on_the_pages_that_one_under_way_will_need():
    simulation = Simulation(24)
    simulation.add(text(640))
    simulation.add(text(300, topic=1), 100)
    simulation.run()
    assert not simulation.queues.preemptions


def test_an_encoder_s_prompts_stay_whole_and_in_order():
    simulation = Simulation(20, whole_prompts=True, prefix_caching=False)
    for length in (30, 20, 64, 5, 59):
        simulation.add(text(length), 0)
    assert [spans(step) for step in simulation.run()] == [[(0, 30), (0, 20)], [(0, 64)], [(0, 5), (0, 59)]]


def test_a_request_that_waits_for_a_slot_is_passed_only_by_those_that_need_none():
    simulation, one, other = Simulation(20, adapter_slots=1), Adapter("", b"one"), Adapter("", b"other")
    seqs = [simulation.add(text(5), adapter=adapter) for adapter in (one, other, one, None)]
    assert [[seqs.index(entry.seq) for entry in step.seqs] for step in simulation.run()] == [[0, 3], [1], [2]]


@pytest.mark.parametrize(("digest", "start", "cached"), [(b"same", 40, 96), (b"other", 40, 32), (b"same", 41, 32)])
def test_cached_pages_end_where_another_image_begins(digest, start, cached):
    simulation = Simulation(20)
    simulation.add(text(100), images=[PlacedImage(b"", b"same", 40, 80)])
    simulation.run()
    later = simulation.add(text(100), images=[PlacedImage(b"", digest, start, 80)])
    simulation.run()
    assert later.cached_tokens == cached


def test_a_step_ends_before_the_image_whose_file_it_has_no_room_for():
    simulation = Simulation(20, image_bytes=10)
    simulation.add(
        text(30), images=[PlacedImage(bytes(size), b"", at, at + 5) for size, at in ((6, 0), (4, 9), (7, 20))]
    )
    simulation.add(text(10, topic=1), images=[PlacedImage(bytes(4), b"", 0, 5)])
    assert [spans(step) for step in simulation.run()] == [[(0, 20)], [(20, 10)], [(0, 10)]]


def test_requests_start_by_priority_and_then_by_arrival():
    simulation = Simulation(20, max_sequences=1)
    seqs = [simulation.add(text(5), priority=priority) for priority in (1, 0, -1, 0)]
    assert [seqs.index(step.seqs[0].seq) for step in simulation.run()] == [2, 1, 3, 0]


@pytest.mark.parametrize(
    ("prompt", "settings", "limits", "cached"),
    [
        (text(120), {}, {}, 96),
        (text(96), {}, {}, 64),  # the last token is computed, for its logits
        (text(70) + text(50, topic=1), {}, {}, 64),
        ([5, *text(100)[1:]], {}, {}, 0),
        (text(120), {"cache_salt": "None"}, {}, 0),
        (text(120), {"scored": True}, {}, 0),
        (text(120), {}, {"prefix_caching": False}, 0),
        (text(120), {}, {"state_pages": 2}, 64),
        (text(90), {}, {"state_pages": 2}, 64),
        (text(60), {}, {"state_pages": 2}, 0),
        (text(120), {}, {"state_pages": 2, "windows": [1]}, 64),
        (text(120), {"cache_salt": "a"}, {"state_pages": 2}, 0),
        (text(120), {"adapter": Adapter("", b"a")}, {"state_pages": 2, "adapter_slots": 1}, 0),
        (text(120), {"scored": True}, {"state_pages": 2}, 0),
        (text(120), {}, {"state_pages": 2, "prefix_caching": False}, 0),
        (text(120), {}, {"windows": [None, 40]}, 96),
    ],
)
def test_only_what_the_prefix_cache_lacks_is_computed(prompt, settings, limits, cached):
    simulation = Simulation(20, **limits)
    simulation.add(text(100))
    simulation.run()
    seq = simulation.add(prompt, **settings)
    simulation.run()
    assert seq.cached_tokens == simulation.queues.hit_tokens == cached
    assert simulation.computed[seq] == len(prompt) - cached


def test_copies_of_a_prompt_that_arrive_together_compute_it_once():
    simulation = Simulation(20, chunk_tokens=512)
    copies = [simulation.add(text(200), 3) for _ in range(4)]
    simulation.run()
    assert [simulation.computed[seq] for seq in copies] == [202, 10, 10, 10]


@pytest.mark.parametrize("stages", [1, 3])
def test_spilled_copies_of_a_prompt_compute_it_once(stages):
    simulation = Simulation(16, disk_pages=200, stages=stages)
    copies = [simulation.add(text(900), 3) for _ in range(4)]
    simulation.run()
    assert [simulation.computed[seq] for seq in copies] == [902, 6, 6, 6]


def test_eviction_takes_the_end_of_a_prefix_before_its_start():
    simulation = Simulation(8)
    for prompt in (text(200), text(128, topic=1), text(200)):
        seq = simulation.add(prompt)
        simulation.run()
    assert seq.cached_tokens == 128


@pytest.mark.parametrize("tiers", TIERS)
def test_an_evicted_prefix_comes_back_from_the_lower_tiers(tiers):
    simulation = Simulation(8, **tiers)
    for prompt in (text(200), text(256, topic=1), text(210)):
        seq = simulation.add(prompt)
        simulation.run()
    assert simulation.computed[seq] == 210 - 192
    assert sum(move.inward for move in simulation.moves) == 6


def crowded(**limits):
    simulation = Simulation(8, **limits)
    return simulation, simulation.add(text(90), 160), simulation.add(text(90, topic=1), 100)


def test_the_last_to_arrive_is_preempted_and_computes_again_what_was_evicted():
    simulation, first, second = crowded()
    simulation.run()
    assert simulation.queues.preemptions == 1
    assert simulation.computed[first] == 249
    assert simulation.computed[second] > 189 + 64


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("tiers", TIERS)
def test_a_preempted_request_comes_back_from_the_lower_tiers(tiers, caching):
    simulation, _, second = crowded(prefix_caching=caching, **tiers)
    simulation.run()
    assert simulation.queues.preemptions == 1
    assert simulation.computed[second] < 189 + 32  # only its unfinished page
    assert second.cached_tokens == 0
    assert bool(simulation.queues.pool.index) == caching


def test_a_state_stays_in_its_slots_while_the_rest_of_its_request_spills():
    simulation = Simulation(8 + 5, state_pages=5, disk_pages=40)
    simulation.add(text(100, topic=1), 50)
    simulation.step()
    long = simulation.add(text(900), 20)
    simulation.step()
    state = list(long.state)
    simulation.run()
    assert len(state) == 5 and simulation.computed[long] == 919
    assert simulation.moves and not any(move.page in state and move.tier != DEVICE for move in simulation.moves)


def test_a_window_keeps_only_its_pages():
    simulation = Simulation(60, windows=[None, 64], chunk_tokens=32)
    seq = simulation.add(text(990), 20)
    while seq.computed < 1000:
        simulation.step()
        assert len(seq.tables[1].pages) <= 3
    assert len(seq.tables[0].pages) == 32


def test_a_window_lets_a_long_request_run_from_a_small_pool():
    simulation = Simulation(5, windows=[64])
    simulation.add(text(2000), 40)
    assert not any(step.spilled for step in simulation.run())


@pytest.mark.parametrize("tiers", [*TIERS, {"disk_pages": 25}])
def test_a_request_of_four_pools_is_computed_once(tiers):
    simulation = Simulation(8, **tiers)
    seq = simulation.add(text(1000), 24)
    assert all(step.spilled for step in simulation.run())
    assert simulation.computed[seq] == 1023
    assert {move.tier for move in simulation.moves} == {HOST if name == "host_pages" else DISK for name in tiers}


def test_a_request_that_outgrows_the_pool_goes_on_spilled():
    simulation = Simulation(8, disk_pages=20)
    seq = simulation.add(text(250), 60)
    steps = simulation.run()
    assert (steps[0].spilled, steps[-1].spilled, simulation.computed[seq]) == (False, True, 309)


def test_a_spilled_request_takes_back_the_room_that_others_leave():
    simulation = Simulation(16, disk_pages=40)
    long = simulation.add(text(600), 300)
    for _ in range(12):
        simulation.step()
    short = simulation.add(text(300, topic=1), 5)
    while short in simulation.live:
        simulation.step()
    pushed_out = sum(page.tier == DEVICE for page in long.pages())
    simulation.step()
    assert pushed_out <= 7 and sum(page.tier == DEVICE for page in long.pages()) >= 15


@pytest.mark.parametrize("spilled_ns", [1000, 7500])
@pytest.mark.parametrize("max_tokens", [1, 50])
def test_a_spilled_request_gets_half_the_time_while_others_keep_coming(spilled_ns, max_tokens):
    simulation = Simulation(16, disk_pages=60)
    long = simulation.add(text(900), 60)
    spent = {True: 0, False: 0}
    while long in simulation.live:
        while len(simulation.live) < 3:
            simulation.add(text(10, topic=1), max_tokens)
        step = simulation.step(nanoseconds=lambda step: spilled_ns if step.spilled else 1000)
        spent[step.spilled] += spilled_ns if step.spilled else 1000
        assert spent[True] <= spent[False] + spilled_ns
        assert spent[False] <= 1.1 * spent[True] + spilled_ns + 1000


def test_a_spilled_step_that_overruns_is_paid_for_even_if_the_others_are_all_waiting():
    simulation = Simulation(16, disk_pages=60)
    simulation.add(text(900), 60)
    turns = []
    for _ in range(12):
        simulation.add(text(10, topic=1))
        turns.append(simulation.step(nanoseconds=lambda step: 4000 if step.spilled else 1000).spilled)
    assert [index for index, spilled in enumerate(turns) if spilled] == [1, 9]


@pytest.mark.parametrize("length", [500, 900])
def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(length):
    simulation = Simulation(16, disk_pages=40, max_sequences=3)
    simulation.add(text(1000, topic=2), 10)
    large = simulation.add(text(length), 10)
    for _ in range(300):
        simulation.add(text(40, topic=1), 8)
        simulation.step()
        if large not in simulation.live:
            break
    assert len(large.tokens) == length + 10


def test_spilled_requests_take_turns_if_the_tiers_hold_them_all():
    simulation = Simulation(8, disk_pages=60)
    seqs = [simulation.add(text(400, topic), 5) for topic in range(2)]
    turns = [seqs.index(step.seqs[0].seq) for step in simulation.run()]
    assert turns[2:10] in ([0, 1] * 4, [1, 0] * 4)


def test_a_lost_page_fails_every_spilled_request_that_shares_it():
    simulation = Simulation(8, disk_pages=80)
    first = simulation.add(text(600), 50)
    while first.computed < 600:
        simulation.step()
    second, apart = simulation.add(text(610), 50), simulation.add(text(400, topic=1), 5)
    while simulation.step().seqs[0].seq is not apart:
        pass
    while not simulation.failed:
        simulation.step(breaks=simulation.queues.spilled[0] is first)
    simulation.run()
    assert simulation.failed == [first, second] and len(apart.tokens) == 405


def test_a_full_disk_fails_the_spilled_request_alone():
    simulation = Simulation(8, disk_pages=40)
    long = simulation.add(text(900), 5)
    others = [simulation.add(text(100, topic), 40) for topic in (1, 2, 3)]
    simulation.run(loses=lambda move: True)
    assert simulation.failed == [long]
    assert all(len(seq.tokens) == 140 for seq in others)


def test_a_cached_page_that_cannot_be_read_is_computed_again():
    simulation = Simulation(8, disk_pages=40)
    for prompt in (text(200), text(256, topic=1), text(210)):
        seq = simulation.add(prompt)
        simulation.run(loses=lambda move: move.inward)
    assert not simulation.failed and simulation.computed[seq] == 18 + 210
    assert seq.cached_tokens == 0
