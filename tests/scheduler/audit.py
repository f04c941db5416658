"""Recounts, from the sequences' tables alone, everything that the page store keeps count of."""

from collections import Counter

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.pages import DEVICE, STATE_GROUP
from tonnage.spec.kv_layout import PAGE_TOKENS


def audit(queues):
    pool, limits = queues.pool, queues.limits
    started = [*queues.running, *queues.spilled]
    assert len({*started, *queues.waiting}) == len(started) + len(queues.waiting)
    assert len(started) <= limits.max_sequences
    for queue in (queues.waiting, queues.running):
        assert queue == sorted(queue, key=lambda seq: seq.order)
    assert not any(seq.tables or seq.state or seq.scheduled or seq.drafts for seq in queues.waiting)

    assert len(queues.open) <= limits.open_steps
    ref_count, pins, num_tokens = Counter(), Counter(), Counter()
    for seq, start, count in (entry for step in queues.open for entry in step.live_seqs):
        assert seq in started and start == seq.computed + num_tokens[seq]
        num_tokens[seq] += count
    states = queues.caches._states
    backups = states.backups if states else {}
    assert not states or set(backups) <= set(states._records) == set(started)
    for seq in started:
        assert seq.spilled == (seq in queues.spilled)
        backup = backups.get(seq, [])
        assert len(seq.state) == limits.state_pages and len(backup) == (limits.state_pages if seq.drafts else 0)
        state = seq.state + backup
        assert all((page.group, page.ref_count, page.key) == (STATE_GROUP, 1, None) for page in state)
        assert seq in num_tokens or not seq.drafts
        assert seq.scheduled == seq.computed + num_tokens[seq]
        ref_count.update(seq.pages() + state)
        pins.update(state if seq.spilled else seq.pages() + state)
        for group, table in enumerate(seq.tables):
            assert table.end == ceil_div(seq.scheduled, PAGE_TOKENS)
            for number, page in enumerate(table.pages, table.first):
                assert page.group == group
                if page.key is None:
                    assert page.ref_count == 1
                else:
                    assert number < seq.computed // PAGE_TOKENS and page.key == seq.page_hash(group, number)

    evictable = [page for tier in pool.tiers for page in tier.evictable]
    assert all(page.key is not None and page not in ref_count for page in evictable)
    if states:  # a snapshot keeps a private key only while a step that it rests on is open
        pending = [s for seq in started for s in states._records[seq].snapshots if s.position > seq.computed]
        private = {page for page in evictable if page.key.isdigit()}
        assert private == {page for snapshot in pending for page in snapshot.pages if page.key is not None}
    pages = [*ref_count, *evictable]
    assert all((page.ref_count, page.pins) == (ref_count[page], pins[page]) for page in pages)
    assert all(page.tier == DEVICE and page in ref_count for page in pins)
    assert pool.pinned == len(pins)
    assert set(pool._loose) == {page for page in ref_count if page.tier == DEVICE and page not in pins}
    assert pool.index == {page.key: page for page in pages if page.key is not None}
    assert len(pool.index) == sum(page.key is not None for page in pages)
    for number, tier in enumerate(pool.tiers):
        assert all(page.tier == number for page in tier.evictable)
        taken = [page.slot for page in pages if page.tier == number]
        assert sorted([*taken, *tier._returned, *range(tier._touched, tier.capacity)]) == list(range(tier.capacity))
        assert tier.held == sum(page.tier == number for page in ref_count)
