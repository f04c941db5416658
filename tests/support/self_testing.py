"""Tiny samples for the self-test, and ways to run it under Triton's interpreter."""

import json
import pkgutil
import traceback
import warnings
from dataclasses import replace

from tonnage.cli.selftest import report
from tonnage.planner.hardware.detect import Gpu
from tonnage.selftest import verdict
from tonnage.selftest.cases import cases_for
from tonnage.selftest.child import Ending, Task, run_apart

GPU = Gpu("Triton's interpreter", 4 << 30, 4 << 30)

_TINY = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "vocab_size": 300}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 20}
_TINY |= {"num_experts": 4, "n_routed_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
_TINY |= {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_TINY |= {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300}
_TINY |= {"mamba_num_heads": 2, "n_groups": 2, "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 64}
_WHOLE_BLOCKS = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256) | {"head_dim": 128}
_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
_DELTA_NET |= {"linear_value_head_dim": 32, "head_dim": 32}


def tiny(sample, rows=48, context=100, **settings):
    """The sample, with each size that its config states made small."""

    small = _TINY | (_WHOLE_BLOCKS if sample.gguf_types else {})

    def shrunk(config):
        own = {key: shrunk(value) if key == "text_config" else small.get(key, value) for key, value in config.items()}
        return own | (_DELTA_NET if "Qwen3_5" in str(config) else {})

    sizes = {"max_num_batched_tokens": rows, "max_model_len": context, "max_num_seqs": min(4, rows)}
    return replace(sample, config=shrunk(sample.config), settings={**sample.settings, **sizes, **settings})


def cases_of(sample):
    _, spec, plan, _ = sample.prepare(GPU)
    return cases_for(spec, plan.stages[0], plan.max_model_len)


def check_on(backend, case):
    """Runs a case on a back end in this process. Returns what was being tested when it failed, and why."""
    from tonnage.selftest.checks import check_case
    from tonnage.selftest.memory import GuardedMemory
    from tonnage.selftest.watch import Watch, WrongResultError

    memory, reports = GuardedMemory(backend.allocate), []
    backend.allocate = memory.allocate
    try:
        check_case(case, backend, memory, Watch(lambda **report: reports.append(report), lambda: None))
    except WrongResultError as error:
        return f"{reports[-1]['testing']} {error}"
    return None


def in_this_process(monkeypatch):
    """Children's tasks run here, under the mended interpreter, which saves each the import of torch."""

    def run_here(task, receive, *_, **__):
        try:
            mended(lambda **report: receive(json.loads(json.dumps(report))), task.function, *task.arguments)
        except Exception as error:
            return Ending("raised", str(error), type(error).__name__, traceback.format_exc())
        return None

    for module in (verdict, report):
        monkeypatch.setattr(module, "run_apart", run_here)


def in_mended_children(monkeypatch):
    def run_mended(task, *arguments, **options):
        wrapped = Task(f"{__name__}:mended", (task.function, *task.arguments), task.environment)
        return run_apart(wrapped, *arguments, **options)

    for module in (verdict, report):
        monkeypatch.setattr(module, "run_apart", run_mended)


def mended(send, function, *arguments):
    from tests.support.triton_rig import mend_interpreter

    mend_interpreter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        pkgutil.resolve_name(function)(send, *arguments)
