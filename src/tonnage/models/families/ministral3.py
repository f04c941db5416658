"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow with their position."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.rope_config import rope_settings
from tonnage.models.families import mistral
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.rope import QueryScaling

_USUAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_USUAL_ROPE |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, sliding_window=None)
    if not (b.config.has("rope_parameters") or b.config.has("rope_scaling")):
        b = b.overriding(rope_parameters=_USUAL_ROPE)
    rope = rope_settings(b.config)
    # Mistral's own format has a section for the scaling, and transformers keeps it among RoPE's settings.
    if b.config.has("llama_4_scaling"):
        settings = b.config.get_section("llama_4_scaling")
        settings.require_only(("beta", "original_max_position_embeddings"))
        beta = settings.get_float("beta", positive=False)
    else:
        settings, beta = rope, rope.get_float("llama_4_scaling_beta", 0, positive=False)
    scaling = QueryScaling(beta, settings.get_int("original_max_position_embeddings")) if beta else None
    others = rope.overriding(llama_4_scaling_beta=None).values
    spec = mistral.describe(b.overriding(rope_parameters=others, rope_scaling=None, llama_4_scaling=None))
    return replace(spec, query_scaling=scaling)
