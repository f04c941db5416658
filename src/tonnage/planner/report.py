"""The plan as text, for a terminal or a log."""

from tonnage.core.sizes import format_bytes
from tonnage.planner.plan import Plan


def render_plan(plan: Plan, name: str) -> str:
    """The table of a plan that fits; the refusal of one that does not."""
    if not plan.fits:
        return "\n".join([f"{name} does not fit: {plan.refusal}.", *_option_lines(plan)])
    model = plan.model
    served = "all" if plan.resident_tokens == plan.max_model_len else f"the first {plan.resident_tokens:,}"
    lines = [
        f"{name}: {model.architecture}, {model.parameters / 1e9:.3g}B parameters, {model.dtype}",
        f"Context: {plan.max_model_len:,} tokens, {served} in memory",
        *(f"  {label:<16}{format_bytes(size):>11}  {note}".rstrip() for label, size, note in _rows(plan) if size),
    ]
    for decision in plan.decisions:
        lines += [f"{decision.rung.replace('_', ' ')}: {decision.why}", f"  cost: {decision.cost}"]
    if plan.options:
        lines += ["Options:", *_option_lines(plan)]
    return "\n".join(lines)


def _rows(plan: Plan) -> list[tuple[str, int, str]]:
    items = plan.devices[0].items
    pool_tokens = plan.pool_pages * plan.page_tokens // len(plan.cache.groups)
    return [
        ("runtime", items["runtime"], "interpreter, libraries, tokenizer"),
        ("weights", items["weights"], ""),
        ("activations", items["activations"], f"steps of up to {plan.step.rows:,} tokens"),
        ("staging", items["staging"], "for reading the lower tiers"),
        ("KV cache", items["kv_cache"], f"{pool_tokens:,} tokens in {plan.cache.dtype}, touched as they are used"),
        ("KV host tier", plan.spill.host_bytes, ""),
        ("reserve", plan.host.reserve_bytes, "queued requests and unsent output"),
        ("peak", plan.host.peak_bytes, f"of a budget of {format_bytes(plan.host.budget_bytes)}"),
        ("KV on disk", plan.spill.disk_bytes, f"at most, in {plan.stages[0].disk_folder}"),
        ("weights on disk", plan.spill.weight_bytes, f"in {plan.stages[0].disk_folder}"),
    ]


def _option_lines(plan: Plan) -> list[str]:
    commands = [" ".join(option.flags) for option in plan.options]
    width = max(map(len, commands), default=0)
    return [f"  {command:<{width}}    {option.effect}" for command, option in zip(commands, plan.options, strict=True)]
