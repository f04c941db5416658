"""The architectures that Tonnage runs."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tonnage.core.options import FloatType
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.classifiers import Classifier, on_first_token, on_last_token
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.families import (
    bert,
    chatglm,
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    gemma4_vision,
    glm,
    glm4_moe,
    gpt_oss,
    kimi_k25,
    lfm2,
    llama,
    minimax,
    minimax_m2,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    modernbert,
    mpnet,
    muse_glimmer,
    nemotron_h,
    nemotron_nas,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
    smolvlm,
)
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.model import ModelSpec


class Family(NamedTuple):
    """An entry of the model registry: the functions that describe one architecture."""

    model_type: str
    describe: Callable[[SpecBuilder], ModelSpec]
    # For a config that states none, when no weights are at hand. Where it is not known, fp32 loses nothing.
    usual_dtype: FloatType = "fp32"
    has_mistral_format: bool = False
    tower: Callable[[SpecBuilder, ModelSpec, ImageProcessorConfig], ImageTower | None] | None = None
    classifier: Classifier = on_last_token


_ROBERTA_HEAD = on_first_token("classifier.dense", "tanh", "classifier.out_proj")

FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama.describe),
    "LLaMAForCausalLM": Family("llama", llama.describe),
    "SmolLM3ForCausalLM": Family("smollm3", smollm3.describe, "bf16"),
    "MistralForCausalLM": Family("mistral", mistral.describe, "bf16", has_mistral_format=True),
    "MinistralForCausalLM": Family("ministral", mistral.describe, "bf16", has_mistral_format=True),
    "Ministral3ForCausalLM": Family("ministral3", ministral3.describe, "bf16", has_mistral_format=True),
    "Mistral3ForConditionalGeneration": Family("mistral3", mistral3.describe, "bf16", True, mistral3.describe_tower),
    "MixtralForCausalLM": Family("mixtral", mixtral.describe, "bf16", has_mistral_format=True),
    "Qwen2ForCausalLM": Family("qwen2", qwen2.describe),
    "Qwen3ForCausalLM": Family("qwen3", qwen3.describe),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen3_moe.describe),
    "Qwen3NextForCausalLM": Family("qwen3_next", qwen3_next.describe, "bf16"),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", qwen3_5.describe, "bf16"),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", qwen3_5.describe, "bf16", tower=qwen3_5.describe_tower),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", qwen3_5.describe_moe, "bf16"),
    "Qwen3_5MoeForConditionalGeneration": Family(
        "qwen3_5_moe", qwen3_5.describe_moe, "bf16", tower=qwen3_5.describe_tower
    ),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", qwen3_vl.describe, "bf16", tower=qwen3_vl.describe_tower),
    "Qwen3VLMoeForConditionalGeneration": Family(
        "qwen3_vl_moe", qwen3_vl.describe_moe, "bf16", tower=qwen3_vl.describe_tower
    ),
    "Gemma2ForCausalLM": Family("gemma2", gemma2.describe),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma3.describe),
    "Gemma3ForConditionalGeneration": Family("gemma3", gemma3.describe_with_tower, tower=gemma3.describe_tower),
    "Gemma4ForCausalLM": Family("gemma4_text", gemma4.describe, "bf16"),
    "Gemma4ForConditionalGeneration": Family("gemma4", gemma4.describe, "bf16", tower=gemma4_vision.describe_tower),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", gemma4.describe_unified, "bf16"),
    "Gemma4UnifiedForConditionalGeneration": Family(
        "gemma4_unified", gemma4.describe_unified, "bf16", tower=gemma4_vision.describe_embedder
    ),
    "GptOssForCausalLM": Family("gpt_oss", gpt_oss.describe, "bf16"),
    "Phi3ForCausalLM": Family("phi3", phi3.describe),
    "Phi3VForCausalLM": Family("phi3_v", phi3.describe_with_tower, tower=phi3.describe_tower),
    "Idefics3ForConditionalGeneration": Family("idefics3", smolvlm.describe, tower=smolvlm.describe_tower),
    "SmolVLMForConditionalGeneration": Family("smolvlm", smolvlm.describe, tower=smolvlm.describe_tower),
    "GlmForCausalLM": Family("glm", glm.describe),
    "Glm4ForCausalLM": Family("glm4", glm.describe_0414),
    "Glm4MoeForCausalLM": Family("glm4_moe", glm4_moe.describe, "bf16"),
    "Glm4MoeLiteForCausalLM": Family("glm4_moe_lite", glm4_moe.describe_flash, "bf16"),
    "ChatGLMModel": Family("chatglm", chatglm.describe),
    "ChatGLMForConditionalGeneration": Family("chatglm", chatglm.describe),
    "DeciLMForCausalLM": Family("nemotron-nas", nemotron_nas.describe),
    "NemotronHForCausalLM": Family("nemotron_h", nemotron_h.describe, "bf16"),
    "Lfm2ForCausalLM": Family("lfm2", lfm2.describe, "bf16"),
    "Lfm2MoeForCausalLM": Family("lfm2_moe", lfm2.describe_moe, "bf16"),
    "DeepseekV2ForCausalLM": Family("deepseek_v2", deepseek.describe_v2),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek.describe_v3),
    "KimiK25ForConditionalGeneration": Family("kimi_k25", kimi_k25.describe, "bf16"),
    "Kimi_K25ForConditionalGeneration": Family("kimi_k25", kimi_k25.describe, "bf16"),
    "MuseGlimmerForConditionalGeneration": Family("muse_glimmer", muse_glimmer.describe, "bf16"),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", minimax_m2.describe, "bf16"),
    "MiniMaxForCausalLM": Family("minimax", minimax.describe, "bf16"),
    "MiniMaxText01ForCausalLM": Family("minimax_text_01", minimax.describe_original, "bf16"),
    "MiniMaxM1ForCausalLM": Family("minimax_m1", minimax.describe_original, "bf16"),
    "BertModel": Family("bert", bert.describe, classifier=on_first_token("pooler.dense", "tanh", "classifier")),
    "RobertaModel": Family("roberta", bert.describe_roberta, classifier=_ROBERTA_HEAD),
    "XLMRobertaModel": Family("xlm-roberta", bert.describe_roberta, classifier=_ROBERTA_HEAD),
    "DistilBertModel": Family(
        "distilbert", bert.describe_distilled, classifier=on_first_token("pre_classifier", "relu", "classifier")
    ),
    "MPNetModel": Family("mpnet", mpnet.describe, classifier=_ROBERTA_HEAD),
    "ModernBertModel": Family("modernbert", modernbert.describe, classifier=modernbert.classifier),
}

_POOLING_FORM = re.compile(r"(\w+?)(?:Text)?(?:Model|ForMaskedLM|ForPreTraining|ForSequenceClassification)")


def family_of(architecture: object, model_type: object) -> Family | None:
    """A family also runs the forms of its architecture that have no head, or a classifier."""
    if not isinstance(architecture, str):
        return None
    if architecture in FAMILIES or not (form := _POOLING_FORM.fullmatch(architecture)):
        return FAMILIES.get(architecture)
    kin = [family for name, family in FAMILIES.items() if name.startswith((f"{form[1]}For", f"{form[1]}Model"))]
    return min(kin, key=lambda family: family.model_type != model_type, default=None)
