import pytest

from tests.scheduler.simulation import Simulation, text
from tonnage.core.options import Speculation
from tonnage.engine.loop.proposers import NgramProposer

NGRAM = Speculation(num_speculative_tokens=7, prompt_lookup_max=4, prompt_lookup_min=2)


def copying(length):
    """A model that copies a prompt of that length, and changes one token in fifty."""
    return lambda position, digest: 1000 + position % length if position % 50 else 7


def proposed(tokens, speculation=NGRAM):
    seq = Simulation(40).add(tokens, 100)
    drafts = NgramProposer(speculation).propose([seq])
    return drafts[seq].tokens if drafts else []


def test_a_guess_is_what_followed_the_longest_match():
    assert proposed([1, 2, 3, 4, 50, 51, 3, 4, 60, 1, 2, 3, 4]) == [50, 51, 3, 4, 60, 1, 2]
    assert proposed([1, 2, 3, 4, 50, 51, 3, 4, 60, 9, 9, 3, 4])[0] == 60
    assert proposed([4, 50, 51, 4]) == []
    assert proposed([9, 1, 2, 1, 2]) == [1, 2, 1, 2, 1, 2, 1]


def test_a_collision_in_the_table_is_never_taken_for_a_match(monkeypatch):
    monkeypatch.setattr("tonnage.engine.loop.proposers._TABLE_ENTRIES", 3)
    assert all(proposed(text(length)) == [] for length in range(1, 30))


@pytest.mark.parametrize(("device_pages", "spilled"), [(40, False), (8, True)])
def test_a_copy_takes_a_quarter_of_the_steps(device_pages, spilled):
    simulation = Simulation(device_pages, disk_pages=40, speculation=NGRAM, model=copying(400), chunk_tokens=512)
    simulation.add(text(400), 300)
    steps = simulation.run()
    assert len(steps) < 300 / 4 and steps[-1].spilled == spilled
    assert max(step.seqs[0].num_tokens for step in steps[5:]) == 8


def test_few_rows_go_to_guesses_that_keep_failing():
    simulation = Simulation(40, speculation=NGRAM, model=lambda position, digest: digest % 1009 % 12)
    seq = simulation.add(text(10), 1000)
    steps = simulation.run()
    assert 0 < simulation.computed[seq] - 9 - len(steps) < 50


def test_there_are_no_drafts_in_a_large_batch():
    simulation = Simulation(40, speculation=NGRAM, model=copying(8))
    for _ in range(8):
        simulation.add(text(8), 60)
    assert len(simulation.run()) == 60


def test_the_pages_that_drafts_filled_serve_the_next_turn():
    simulation = Simulation(40, speculation=NGRAM, model=copying(100))
    first = simulation.add(text(100), 200)
    simulation.run()
    second = simulation.add([*first.tokens, 5])
    simulation.run()
    assert second.cached_tokens == 288
