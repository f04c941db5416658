"""vLLM's environment variables. Like a flag, each works, is ignored with a warning, or is refused by name."""

import logging
import os
import re
from typing import Any, NamedTuple

from tonnage.config.flag_values import Reader
from tonnage.config.unsupported_flags import REPLICAS
from tonnage.core.errors import InputError
from tonnage.core.terminal import printable

logger = logging.getLogger("tonnage")


class Refusal(NamedTuple):
    """Why a variable is refused, and the values that ask for nothing."""

    instead: str
    harmless: tuple[str, ...] = ("0", "false")


# Each is read where it applies.
WORKING = (
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_ENABLE_RESPONSES_API_STORE",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_IMAGE_FETCH_TIMEOUT",
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_LOGGING_LEVEL",
    "VLLM_LOG_STATS_INTERVAL",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
    "VLLM_SKIP_MODEL_NAME_VALIDATION",
    "VLLM_USE_MODELSCOPE",
)
_ADAPTERS = Refusal("list the adapters with --lora-modules")
_PROMPT = Refusal("the chat template writes the system message")
_QUANTIZE = Refusal("give --quantization int8 or int4, or a quantized checkpoint")
REFUSED = {
    "VLLM_BATCH_INVARIANT": Refusal("results can differ by rounding from one batch to another"),
    "VLLM_DP_SIZE": Refusal(REPLICAS, ("1",)),
    "VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": _PROMPT,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": _QUANTIZE,
    "VLLM_LORA_RESOLVER_CACHE_DIR": _ADAPTERS,
    "VLLM_LORA_RESOLVER_HF_REPO_LIST": _ADAPTERS,
    "VLLM_MEDIA_CONNECTOR": Refusal("images come from http, data and file URLs", ("http",)),
    "VLLM_MODEL_REDIRECT_PATH": Refusal("give the model's folder, and its name with --served-model-name"),
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": Refusal("the model's router chooses the experts"),
    "VLLM_PLUGINS": Refusal("Tonnage loads no code from outside"),
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": _QUANTIZE,
    "VLLM_SYSTEM_START_DATE": _PROMPT,
    "VLLM_TEST_FORCE_LOAD_FORMAT": Refusal("give --load-format"),
}
# Kubernetes sets these in every pod, for each service whose name begins with vllm.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP)(_\w+)?)")


def from_environment(name: str, reader: Reader) -> Any:
    """The variable's value, or None if it is unset or empty."""
    value = os.environ.get(name)
    try:
        return reader(value) if value else None
    except ValueError as error:
        raise InputError(f"{name}={printable(value or '')}: {error}") from None


def refused_variables() -> list[str]:
    """The reason for each variable that is set, and that stops a start."""
    return [
        f"{name} is not supported: {refusal.instead}; unset it"
        for name, refusal in REFUSED.items()
        if os.environ.get(name, "").strip().lower() not in ("", *refusal.harmless)
    ]


def check_environment() -> None:
    """Raises for a refused variable, and warns of those that are ignored. No value is shown, as it may be a secret."""
    if reasons := refused_variables():
        raise InputError(reasons[0])
    ignored = [
        printable(name)
        for name, value in sorted(os.environ.items())
        if name.startswith("VLLM_")
        and name not in (*WORKING, *REFUSED)
        and not (_SERVICE_LINK.fullmatch(name) or value.startswith("tcp://"))
    ]
    if ignored:
        logger.warning("Ignoring variables of vLLM that Tonnage does not read: %s", ", ".join(ignored))
