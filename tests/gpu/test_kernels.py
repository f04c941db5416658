"""Every shared case of tests/kernels, on the Triton back end."""

# ruff: noqa: F401 (pytest collects what is imported)

import pytest

from tests.kernels.test_attention import (
    test_a_reused_page_does_not_leak_infinities,
    test_an_encoder_sees_its_whole_span_unrotated,
    test_an_encoders_window_has_two_sides_and_its_bias_goes_by_distance,
    test_linear_attention_carries_its_state_between_steps,
    test_more_heads_on_one_key_than_a_band_holds,
    test_prefill_and_split_decode_match_the_reference,
    test_sinks_count_once_and_a_second_reader_writes_nothing,
    test_variants_match_the_reference,
)
from tests.kernels.test_delta_net import (
    test_a_gate_scales_each_value_or_each_head,
    test_the_convolution_carries_its_inputs_between_steps,
    test_the_delta_rule_carries_its_state_between_steps,
)
from tests.kernels.test_linear import (
    test_a_gate_may_write_over_its_first_half,
    test_a_member_is_overwritten_in_place,
    test_a_norm_with_a_bias_centers_rows_that_lie_far_from_zero,
    test_a_product_reads_the_rows_that_other_routes_left_alone,
    test_a_product_refuses_a_norm_with_a_bias,
    test_a_stack_without_routes_multiplies_each_head_by_its_own_member,
    test_an_adapter_changes_only_the_listed_rows,
    test_an_embedding_updates_its_rows,
    test_codes_by_column_are_turned_as_they_are_packed,
    test_embedding_rows_are_read_back_exactly,
    test_experts_each_have_their_own_scales,
    test_experts_run_as_grouped_products,
    test_experts_take_a_clamped_swiglu_biases_and_scales_of_their_own,
    test_gelu_is_exact_to_a_millionth,
    test_norm_add_normalizes_each_head,
    test_norm_selection_gate_and_activation_are_fused,
    test_products_of_every_height_match_the_reference,
    test_quantizing_loses_little_and_keeps_zeros,
    test_rows_are_read_as_they_were_when_the_read_started,
    test_weights_are_converted_as_torch_rounds_them,
    test_wide_rows_are_summed_in_runs,
)
from tests.kernels.test_sample import (
    test_broken_logits_still_give_a_token,
    test_drawn_tokens_feed_the_next_step,
    test_draws_match_the_reference,
    test_even_draws_follow_the_distribution,
    test_one_broken_logit_marks_its_row_alone,
)
from tests.support.triton_rig import ON_GPU

pytestmark = pytest.mark.slow

__test__ = ON_GPU  # tests/kernels/test_cuda.py has the interpreter's choice of them


@pytest.fixture
def build():
    return "triton"
