"""Recounts, from the requests' tables alone, everything that the page store keeps count of."""

from collections import Counter

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.pages import DEVICE
from tonnage.spec.kv_layout import PAGE_TOKENS


def audit(scheduler):
    store, limits = scheduler.store, scheduler.limits
    started = [*scheduler.running, *scheduler.spilled]
    assert len({*started, *scheduler.waiting}) == len(started) + len(scheduler.waiting)
    assert len(started) <= limits.max_sequences
    for queue in (scheduler.waiting, scheduler.running):
        assert queue == sorted(queue, key=lambda request: request.order)
    assert not any(
        request.tables or request.state or request.scheduled or request.drafts for request in scheduler.waiting
    )

    assert len(scheduler.open) <= limits.open_steps
    holders, pins, rows = Counter(), Counter(), Counter()
    for request, start, count in (work for step in scheduler.open for work in step.live_work):
        assert request in started and start == request.computed + rows[request]
        rows[request] += count
    for request in started:
        assert request.spilled == (request in scheduler.spilled)
        assert len(request.state) == limits.state_pages
        assert all(page.holders == 1 and page.key is None for page in request.state)
        assert request in rows or not request.drafts
        assert request.scheduled == request.computed + rows[request]
        holders.update(request.pages() + request.state)
        pins.update(request.state if request.spilled else request.pages() + request.state)
        for group, table in enumerate(request.tables):
            assert table.end == ceil_div(request.scheduled, PAGE_TOKENS)
            for number, page in enumerate(table.pages, table.first):
                assert page.group == group
                if page.key is None:
                    assert page.holders == 1
                else:
                    assert number < request.computed // PAGE_TOKENS and page.key == request.key(group, number)

    idle = [page for tier in store.tiers for page in tier.idle]
    assert all(page.key is not None and page not in holders for page in idle)
    pages = [*holders, *idle]
    assert all((page.holders, page.pins) == (holders[page], pins[page]) for page in pages)
    assert all(page.tier == DEVICE and page in holders for page in pins)
    assert store.pinned == len(pins)
    assert set(store._loose) == {page for page in holders if page.tier == DEVICE and page not in pins}
    assert store.index == {page.key: page for page in pages if page.key is not None}
    assert len(store.index) == sum(page.key is not None for page in pages)
    for number, tier in enumerate(store.tiers):
        assert all(page.tier == number for page in tier.idle)
        taken = [page.slot for page in pages if page.tier == number]
        assert sorted([*taken, *tier._returned, *range(tier._touched, tier.capacity)]) == list(range(tier.capacity))
        assert tier.held == sum(page.tier == number for page in holders)
