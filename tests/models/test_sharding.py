"""Shares and stages of a model compute what the whole does. Here the ranks are threads; see also tests/parallel."""

import pytest

from tests.support.model_runs import TOLERANCE, assert_same_scores, generate, largest_error, layout, spilling
from tests.support.quantized_models import FORMATS, quantize
from tests.support.thread_ranks import ThreadRanks
from tests.support.tiny_models import NAMES, build
from tonnage.core.errors import InputError
from tonnage.core.sizes import MIB

pytestmark = pytest.mark.usefixtures("thread_ranks")


@pytest.fixture
def thread_ranks(monkeypatch):
    monkeypatch.setattr("tonnage.engine.core.start_ranks", ThreadRanks)


@pytest.fixture
def cuttable(tiny, tmp_path):
    """The tiny DeepSeek models' experts are a single block wide."""
    return lambda name: build(name, tmp_path, moe_intermediate_size=96) if "deepseek" in name else tiny(name)


@pytest.mark.parametrize("name", NAMES)
def test_two_shares_in_two_stages_match_transformers(cuttable, name):
    model = cuttable(name)
    assert largest_error(model, generate(model.folder, **layout(2, 2)).sequences) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "options"),
    [
        ("qwen2", 4, 1, {}),  # two ranks hold each key-value head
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


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_checkpoint_is_cut_between_its_groups_or_refused(tmp_path, kind):
    model = build("mixtral", tmp_path / "floats", hidden_size=128, head_dim=64, intermediate_size=384)
    folder = quantize(model, tmp_path / "quantized", FORMATS[kind]).folder
    try:
        run = generate(folder, (1, 51), **layout(2, 1))
    except InputError as error:
        assert "act-order" in str(error) and "--pipeline-parallel-size 2" in str(error)
        run = generate(folder, (1, 51), **layout(1, 2))
    assert_same_scores(run, generate(folder, (1, 51)))
