"""How the caches that layers declare are laid out in pages."""

import itertools

import pytest

from tests.support.planning import machine, model
from tonnage.core.options import Options
from tonnage.planner.ladder import make_plan
from tonnage.spec.kv_layout import lay_out_cache

LONG = 262144


def two_head_sizes(layers, kv_heads, global_kv_heads):
    """Five layers in six slide, and the sixth has fewer heads of twice the size."""
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6)
    heads = {"num_key_value_heads": kv_heads, "num_global_key_value_heads": global_kv_heads, "attention_k_eq_v": True}
    sizes = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024, "max_position_embeddings": LONG}
    rest = {"hidden_size_per_layer_input": 0, "hidden_activation": "gelu_pytorch_tanh"}
    return model("Gemma4ForCausalLM", num_hidden_layers=layers, layer_types=kinds, **heads, **sizes, **rest)


def delta_net(layers=32):
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    sizes = {"head_dim": 256, "num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    return model("Qwen3_5ForCausalLM", num_hidden_layers=layers, layer_types=kinds, **sizes)


@pytest.mark.parametrize(
    ("shape", "tensor", "tables"), [((30, 8, 2), 1, 14), ((60, 16, 4), 1, 11), ((30, 8, 2), 4, 6), ((48, 8, 1), 8, 7)]
)
def test_layers_of_two_head_sizes_fill_the_pages_of_a_long_sequence(shape, tensor, tables):
    plan = make_plan(two_head_sizes(*shape), machine(gpus_gib=[80] * tensor), Options(tensor_parallel_size=tensor))
    cache, (layers, _, global_kv_heads) = plan.stages[0].cache, shape
    token_bytes = layers // 6 * max(1, global_kv_heads // tensor) * 2 * 512 * 2
    assert len(cache.groups) <= tables
    assert cache.pages_for(LONG, 1) * cache.page_bytes < 1.1 * LONG * token_bytes
    assert plan.step.table_slots < 3 * plan.step.sequences * LONG // 32  # a window's table is short


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
@pytest.mark.parametrize("layers", [range(32), range(3), range(5, 19)])
def test_the_blocks_of_states_fill_their_pages_and_never_overlap(dtype, layers):
    spec = delta_net()
    cache = lay_out_cache(spec, dtype).for_layers(spec, layers)
    blocks = []
    for layer, name, first, block_bytes in cache.states:
        declared = spec.layers[layer].states[name]
        assert block_bytes >= declared.block_bytes
        for number in range(first, first + declared.blocks):
            page, place = divmod(number, cache.page_bytes // block_bytes)
            start = page * cache.page_bytes + place * block_bytes
            blocks.append((start, start + block_bytes))
    assert len(cache.states) == sum(len(spec.layers[layer].states) for layer in layers) > 0
    assert all(stop <= start for (_, stop), (start, _) in itertools.pairwise(sorted(blocks)))
    room_bytes = cache.state_pages * cache.page_bytes
    assert max(blocks)[1] <= room_bytes < 1.05 * sum(stop - start for start, stop in blocks)


def test_a_stage_without_kv_needs_no_more_state_pages_than_the_whole_model():
    spec = delta_net(layers=4)
    whole = lay_out_cache(spec, "bf16")
    assert whole.for_layers(spec, range(3)).state_pages <= whole.state_pages
    assert whole.for_layers(spec, range(3, 4)).state_pages == 0


@pytest.mark.parametrize(("pool_bytes", "tier"), [(None, "pool_pages"), (2**27, "disk_pages")])
def test_a_plan_has_room_for_snapshots_beside_one_whole_context(pool_bytes, tier):
    options = Options(max_num_seqs=1, max_model_len=8192, kv_cache_memory_bytes=pool_bytes)
    plan = make_plan(delta_net(), machine(), options)
    assert getattr(plan.stages[0], tier) >= 8192 // 32 + 3 * plan.cache.state_pages
