"""Shares and stages of a model compute what the whole does. Here the ranks are threads; see also tests/parallel."""

from contextlib import closing

import pytest

from tests.support.model_runs import (
    TOLERANCE,
    assert_same_scores,
    generate,
    largest_error,
    layout,
    prepare,
    run_batch,
    spilling,
)
from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import NAMES, VOCABULARY, build
from tonnage.core.errors import InputError, SpillError
from tonnage.core.sequences import SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.scheduler.pages import HOST

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("thread_ranks")]


@pytest.fixture
def cuttable(tiny, tmp_path):
    """The tiny DeepSeek models' experts are a single block wide."""
    return lambda name: build(name, tmp_path, moe_intermediate_size=96) if "deepseek" in name else tiny(name)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith(("_vision", "_consolidated"))])
def test_two_shares_in_two_stages_match_transformers(cuttable, name):
    model = cuttable(name)
    assert largest_error(model, generate(model.folder, **layout(2, 2)).sequences) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "options"),
    [
        ("qwen2", 4, 1, {}),  # two ranks hold each key-value head
        ("minimax_m2", 4, 1, {}),  # which its norm of all the keys must count once
        ("minimax", 4, 3, {}),  # and two stages have no page table
        ("nemotron_nas", 4, 6, {}),  # and a stage has no weight at all
        ("gemma3", 1, 3, {"offload_weight_bytes": 100 * MIB}),
        ("minimax", 2, 1, {"backend": "reference"}),  # which runs a step ahead
        ("deepseek_v3", 2, 1, {"backend": "reference", "offload_weight_bytes": 1}),
    ],
)
def test_each_rank_spills_its_own_share(cuttable, tmp_path, name, tensor, pipeline, options):
    model = cuttable(name)
    run = generate(
        model.folder, **spilling(model.folder, kv_disk_dir=str(tmp_path), **layout(tensor, pipeline), **options)
    )
    assert largest_error(model, run.sequences) < TOLERANCE and run.stats.spill_read_bytes_total


@pytest.mark.parametrize(
    "kind", ["gptq", "awq", "w4a16, asymmetric", "w8a8, asymmetric", "fp8, per block", "mixed", "modelopt mixed"]
)
def test_a_quantized_checkpoint_is_cut_between_its_groups(tmp_path, kind):
    model = build("mixtral", tmp_path / "floats", hidden_size=128, head_dim=64, intermediate_size=384)
    quantized = quantize(model, tmp_path / "quantized", FORMATS[kind])
    run = generate(quantized.folder, (1, 51), backend="reference", **layout(2, 1))
    assert largest_error(quantized.dequantized, run.sequences) < TOLERANCE


def test_shards_that_are_quantized_while_loading_give_the_tokens_of_one(tiny):
    """The native products round their inputs, which lets a last bit of difference in a sum grow."""
    runs = (generate(tiny("llama").folder, quantization="int8", **ranks) for ranks in (layout(2, 1), {}))
    assert_same_scores(*runs, 0.05)


def test_act_order_is_refused_with_the_layout_that_works(tiny, tmp_path):
    folder = quantize(tiny("llama"), tmp_path / "quantized", FORMATS["gptq, act-order"]).folder
    with pytest.raises(InputError, match=r"act-order.* --tensor-parallel-size 1 --pipeline-parallel-size 2"):
        generate(folder, **layout(2, 1))
    assert_same_scores(generate(folder, (1, 51), **layout(1, 2)), generate(folder, (1, 51)))


@pytest.mark.parametrize(("tensor", "pipeline", "rank"), [(2, 1, 1), (2, 2, 0), (1, 2, 1)])
@pytest.mark.parametrize("method", ["read", "write"])
def test_one_ranks_failing_disk_fails_the_spilled_request_alone(tiny, monkeypatch, tensor, pipeline, rank, method):
    def fail(*_):
        raise SpillError("the disk is gone")

    model = tiny("llama")
    long, short = SequenceInput(list(range(300)) * 2, 5), SequenceInput([1, 2, 3], 40)
    with closing(EngineCore(*prepare(model.folder, **spilling(model.folder, **layout(tensor, pipeline))))) as core:
        with monkeypatch.context() as patch:
            patch.setattr(core._ranks.runners[rank]._tiers._stores[HOST], method, fail)
            core.add(long)
            core.add(short)
            outputs = [output for _ in iter(core.has_work, False) for output in core.step()]
        assert [(output.seq_id, str(output.error)) for output in outputs if output.error] == [
            (long.seq_id, "the disk is gone")
        ]
        tokens = [*short.prompt, *(output.token for output in outputs if output.seq_id == short.seq_id)]
        assert model.logprobs(tokens[:-1], 3)[2:].argmax(-1).tolist() == tokens[3:] and len(tokens) == 43
        assert largest_error(model, run_batch(core, VOCABULARY).sequences) < TOLERANCE
