"""Plans as text of 80 columns, for a terminal or a log. It reads the same without colour."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from tonnage.core.sizes import GIB, format_bytes
from tonnage.core.terminal import printable, wrapped
from tonnage.planner.hardware.gpus import MAX_GPUS, why_unsupported
from tonnage.planner.plan import AMPLE_BYTES, Device, ModelSummary, Plan, Remedy
from tonnage.planner.remedies import format_speed
from tonnage.planner.sizing import GPUS_PER_MACHINE, Sizing
from tonnage.planner.traffic import Traffic

GLYPHS = {
    "runtime": "░",
    "weights": "█",
    "expert_cache": "▙",
    "activations": "▓",
    "graphs": "▪",
    "staging": "▫",
    "adapters": "▚",
    "image_tower": "▞",
    "image_work": "▖",
    "draft_model": "▗",
    "kv_cache": "▒",
}
FREE_GLYPH = "·"
_BAR_CELLS = 48
_FLAG_COLUMNS = 30
_NO_GAIN = "quantized weights count as no faster on a GPU, as our kernels have shown no gain there"
_FORMATS = {"kv": "KV", "gpu": "GPU", "gpus": "GPUs"}


def render_plan(plan: Plan, name: str, obstacles: Sequence[str] = ()) -> str:
    """The table of a plan that fits, or the refusal. `obstacles` are other reasons that `serve` would not start."""
    warning = wrapped(plan.gpu_warning, rest="  ") if plan.gpu_warning else []
    if not plan.fits:
        refusal = wrapped(f"{plan.refusal}.", f"{printable(name)} does not fit: ", "")
        return "\n".join([*warning, *_obstacle_lines(obstacles), *refusal, *_option_lines(plan.options)])
    verdict = f"{'Otherwise it would fit' if obstacles else 'Fits'} {_where_it_fits(plan)}"
    sections = [
        [*_title(plan.model, name), *warning, *_obstacle_lines(obstacles), *wrapped(verdict)],
        [*_bars(plan), *_rows(plan)],
        [*_service(plan)],
        ["How it fits:", *_decision_lines(plan)] if plan.decisions else [],
        ["Options:", *_option_lines(plan.options)] if plan.options else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def render_sizing(sizing: Sizing, name: str, obstacles: Sequence[str] = ()) -> str:
    model, context, rows = sizing
    lines = [
        *_title(model, name),
        *_obstacle_lines(obstacles),
        f"The fewest GPUs that hold it and {context:,} tokens without spilling:",
        "",
        f"{'GPU':<28}{'GiB':>6}{'count':>7}  {'layout':<15}{'KV tokens':>11}{'tokens/s':>10}",
    ]
    for gpu, plan in rows:
        label = f"{gpu.name} *" if why_unsupported(gpu) else gpu.name
        line = f"{label:<28}{gpu.total_bytes / GIB:>6.1f}"
        if plan is None:
            lines.append(f"{line}{'-':>7}")
            continue
        sizes = (("TP", plan.parallel.tensor), ("PP", plan.parallel.pipeline))
        layout = " x ".join(f"{kind} {size}" for kind, size in sizes if size > 1)
        speed = format_speed(plan.decode_speed) if plan.decode_speed else "-"
        lines.append(f"{line}{len(plan.devices):>7}  {layout:<15}{plan.pool_tokens:>11,}{speed:>10}")
    notes = ["tokens/s: an estimate for one short request; rough for several GPUs"]
    if model.quantization:
        notes += wrapped(_NO_GAIN, "  ")
    if any(plan is None for _, plan in rows):
        notes.append(f"-: no count up to {MAX_GPUS} will do")
    if any(plan and len(plan.devices) > GPUS_PER_MACHINE for _, plan in rows):
        notes.append(f"count: over {GPUS_PER_MACHINE} takes several machines")
    notes.append("Laptops are left out; name one like --gpu '4070 Laptop'")
    return "\n".join([*lines, "", *notes, "*: Tonnage does not run on this GPU"])


def render_traffic(traffic: Traffic) -> str:
    need = f"{traffic.requests:,} x {traffic.tokens:,} tokens need {format_bytes(traffic.kv_bytes)} of KV cache"
    if traffic.fits:
        return "\n".join(wrapped(f"yes. {need}, and there is room for {traffic.at_once:,}.", "Concurrency: ", "  "))
    ending = "All can, with one of these:" if traffic.options else "No single change of flags is enough."
    verdict = f"no. {need}. {traffic.at_once:,} can run at once; the limit is {traffic.limit}. {ending}"
    return "\n".join([*wrapped(verdict, "Concurrency: ", "  "), *_option_lines(traffic.options)])


def _title(model: ModelSummary, name: str) -> list[str]:
    count = f"{model.parameters / 1e9:,.1f}B" if model.parameters >= 1e9 else f"{model.parameters / 1e6:.3g}M"
    numbers = f"{model.quantization} and {model.dtype}" if model.quantization else model.dtype
    return wrapped(f"{name}: {model.architecture}, {count} parameters, {numbers}", rest="  ")


def _obstacle_lines(obstacles: Sequence[str]) -> list[str]:
    return [line for obstacle in obstacles for line in wrapped(obstacle, rest="  ")]


def _where_it_fits(plan: Plan) -> str:
    cards = [(name, len(list(run))) for name, run in groupby(device.name for device in plan.devices)]
    place = "in RAM" if plan.on_cpu else "on " + " and ".join(f"{count} x {name}" for name, count in cards)
    if plan.spill.weight_bytes:
        return f"{place}: {plan.max_model_len:,} tokens, but slowly, as weights stream."
    if plan.spill.expert_bytes:
        tier = "on disk" if plan.spill.expert_cache_bytes else "in host RAM"
        return f"{place}: {plan.max_model_len:,} tokens, with experts {tier}."
    if plan.is_resident:
        return f"{place}: all {plan.max_model_len:,} tokens of context at full speed."
    return f"{place}: {plan.max_model_len:,} tokens, the first {plan.resident_tokens:,} at full speed."


def _bars(plan: Plan) -> Iterator[str]:
    """One for each device; beyond a machine's worth, one for each run of like devices."""
    many, kind = len(plan.devices) > GPUS_PER_MACHINE, "Rank" if plan.on_cpu else "GPU"
    for _, run in groupby(enumerate(plan.devices), lambda pair: _bar(pair[1]) if many else pair[0]):
        ranks, devices = zip(*run, strict=True)
        label = "RAM" if plan.on_cpu and len(plan.devices) == 1 else _span(kind, ranks[0], ranks[-1])
        yield f"{label:<10} {_bar(devices[0])}"
    if plan.idle_gpus:
        yield f"{_span(kind, len(plan.devices), len(plan.devices) + plan.idle_gpus - 1):<10} idle"


def _span(kind: str, first: int, last: int) -> str:
    return f"{kind} {first}" if first == last else f"{kind} {first}-{last}"


def _bar(device: Device) -> str:
    """An item that rounds to no cell still gets one, at the cost of the largest."""
    sizes = {glyph: device.items[name] for name, glyph in GLYPHS.items() if device.items.get(name)}
    ends = [0, *(round(end * _BAR_CELLS / device.total_bytes) for end in accumulate(sizes.values()))]
    cells = [max(1, stop - start) for start, stop in pairwise(ends)]
    cells[cells.index(max(cells))] -= max(0, min(max(cells) - 1, sum(cells) - ends[-1]))
    bar = "".join(glyph * count for glyph, count in zip(sizes, cells, strict=True))
    return f"{bar:{FREE_GLYPH}<{_BAR_CELLS}} {sum(sizes.values()) / GIB:.2f} of {device.total_bytes / GIB:.2f} GiB"


def _rows(plan: Plan) -> Iterator[str]:
    rank = max(range(len(plan.devices)), key=lambda rank: sum(plan.devices[rank].items.values()))
    items, spill, host, first = plan.devices[rank].items, plan.spill, plan.host, plan.stages[0]
    whose = f"on rank {rank}, the fullest" if len(plan.stages) > 1 else "on each" if len(plan.devices) > 1 else ""
    notes = {
        "runtime": "interpreter, libraries, tokenizer" if plan.on_cpu else "CUDA context and libraries",
        "weights": whose,
        "expert_cache": "the routed experts that were used last",
        "activations": f"steps of up to {plan.step.rows:,} tokens",
        "graphs": f"decode steps of up to {max(first.graph_sizes, default=0)} requests"
        + (", and draft steps" if first.draft_graph_sizes else ""),
        "staging": "for reading the lower tiers",
        "adapters": f"slots for {plan.step.adapter_slots} at a time",
        "image_tower": "the image encoder's weights",
        "image_work": "one tile at a time" + (", decoding one image, libraries" if plan.on_cpu else ""),
        "draft_model": f"its weights, and KV for {plan.draft.pool_tokens:,} tokens" if plan.draft else "",
        "kv_cache": f"{plan.pool_tokens:,} tokens in {plan.cache.dtype}",
    }
    if not plan.cache.is_linear and plan.pool_tokens >= plan.max_model_len:
        notes["kv_cache"] += ", as full contexts"
    rows = [(f"  {glyph} {_words(name)}", items.get(name, 0), notes[name]) for name, glyph in GLYPHS.items()]
    budget = "needed" if host.budget_bytes == AMPLE_BYTES else f"of a budget of {format_bytes(host.budget_bytes)}"
    if plan.unified:
        budget = f"of the {format_bytes(host.budget_bytes)} that the GPU leaves"
    rows += [
        ("Host RAM", host.peak_bytes, f"{budget}; {format_bytes(host.reserve_bytes)} for requests"),
        ("  KV tier", spill.host_bytes, "of that"),
        ("  weights", spill.weight_bytes if first.weights_on_host else 0, "streamed to the GPU in each step"),
        ("  experts", 0 if spill.expert_cache_bytes else spill.expert_bytes, "of that"),
        ("  expert cache", 0 if plan.on_cpu or plan.unified else spill.expert_cache_bytes, "of that"),
        ("Experts on disk", spill.expert_bytes if spill.expert_cache_bytes else 0, f"in {first.disk_folder}"),
        ("KV on disk", spill.disk_bytes, f"at most, in {first.disk_folder}"),
        ("Weights on disk", 0 if first.weights_on_host else spill.weight_bytes, f"in {first.disk_folder}"),
    ]
    for label, size, note in rows:
        if size:
            start = f"{label:<16}{format_bytes(size):>11}  "
            yield from wrapped(note, start) or [start.rstrip()]


def _words(name: str) -> str:
    return " ".join(_FORMATS.get(word, word) for word in name.split("_"))


def _service(plan: Plan) -> Iterator[str]:
    counts = (f"{each.requests} of {_tokens(each.tokens)}" for each in plan.concurrency if each.requests)
    if text := ", ".join(counts):
        yield from wrapped(f"{text} tokens", "Requests at once:   ")
    speeds: list[str] = []
    for each in plan.decode:
        unit, note = "" if speeds else " tokens/s", " (spilled)" if each.spills else ""
        speeds.append(f"{format_speed(each.tokens_per_second)}{unit} at {_tokens(each.tokens)}{note}")
    if speeds:
        yield from wrapped(", ".join(speeds), "Decode (estimate):  ")
    for line in _estimate_basis(plan):
        yield from wrapped(line, " " * len("Decode (estimate):  "))


def _estimate_basis(plan: Plan) -> Iterator[str]:
    if not (rates := plan.rates):
        return
    others = f"disk {rates.disk_gb_s:g}"
    if not (plan.on_cpu or plan.unified):
        others = f"bus {rates.bus_gb_s:g}, {others}"
    if rates.ram_is_measured:
        yield f"RAM reads at {rates.ram_gb_s:g} GB/s here; assumes {others}"
    else:
        yield f"assumes {others} GB/s" if plan.unified else f"assumes RAM at {rates.ram_gb_s:g} GB/s, {others}"
    if plan.spill.expert_cache_bytes:
        yield "and that tokens reuse recent experts, as on real text"
    if plan.model.quantization and not plan.on_cpu:
        yield _NO_GAIN
    if plan.parallel.ranks > 1:
        yield "rough, as several devices have never been timed together"


def _tokens(count: int) -> str:
    return f"{count:,}" if count % 4096 else f"{count // 1024}K"


def _decision_lines(plan: Plan) -> Iterator[str]:
    for decision in plan.decisions:
        yield from wrapped(f"{_words(decision.rung)}: {decision.why}. Cost: {decision.cost}.", "  - ")


def _option_lines(options: Sequence[Remedy]) -> Iterator[str]:
    commands = [" ".join(option.flags) for option in options]
    width = max((len(command) for command in commands if len(command) <= _FLAG_COLUMNS), default=4)
    for command, option in zip(commands, options, strict=True):
        if len(command) > width:
            yield f"  {command}"
        yield from wrapped(option.effect, f"  {command if len(command) <= width else '':<{width}}  ")
