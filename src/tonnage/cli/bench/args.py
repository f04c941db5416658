"""The flags of `tonnage bench serve`, as a flag table, under vLLM's names."""

# ruff: noqa: RUF009 (the calls in the table return dataclass fields)

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tonnage.config import flag_values as read
from tonnage.config.flag_table import Constraint, check_flags, flag, flag_name
from tonnage.core.errors import InputError

LATENCIES = ("ttft", "tpot", "itl", "e2el")
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
SECTIONS = {
    "backend": "server",
    "dataset_name": "prompts",
    "request_rate": "load",
    "ignore_eos": "requests",
    "percentile_metrics": "results",
}
_POSITIVE = Constraint("more than 0", lambda value: value > 0)
_FINITE = Constraint("a finite number", math.isfinite)


def _real(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError("it should be a number") from None


def _sampling() -> Any:
    return flag(_real, None, "sent if it is given", metavar="NUMBER", must_be=_FINITE)


@dataclass(frozen=True)
class BenchArgs:
    """The settings of one load test."""

    backend: str = flag(read.one_of("openai", "vllm", "openai-chat"), "openai", "completions, or chat")
    base_url: str | None = flag(read.text, None, "in place of --host and --port", metavar="URL")
    host: str = flag(read.text, "127.0.0.1", "the server's address", metavar="HOST")
    port: int = flag(read.integer, 8000, "its port", metavar="PORT")
    endpoint: str | None = flag(read.text, None, "the route (/v1/completions, or that for chat)", metavar="PATH")
    api_key: str | None = flag(read.text, None, "its key (VLLM_API_KEY, or else OPENAI_API_KEY)", metavar="KEY")
    header: Sequence[str] = flag(read.names, (), "more headers", metavar="NAME=VALUE")
    insecure: bool = flag(read.switch, False, "do not check its TLS certificate")
    ready_check_timeout_sec: float = flag(read.number, 0, "wait so long for it to start", metavar="SECONDS")
    model: str | None = flag(read.text, None, "a Hugging Face id or a folder (the server's first)")
    served_model_name: str | None = flag(read.text, None, "its name in requests, if that differs")
    tokenizer: str | None = flag(read.text, None, "take the tokenizer from another model or folder")
    tokenizer_mode: str = flag(read.one_of("auto", "hf", "slow", "mistral"), "auto", "as for `serve`")
    skip_tokenizer_init: bool = flag(read.switch, False, "load none: random prompts are common English words")
    trust_remote_code: bool = flag(read.switch, False, "accepted; Tonnage never runs a model's own code")

    dataset_name: str | None = flag(
        read.one_of("random", "custom", "sharegpt"), None, "(random, or custom if there is a --dataset-path)"
    )
    dataset_path: str | None = flag(read.text, None, 'for custom, lines like {"prompt": "..."}', metavar="FILE")
    num_prompts: int = flag(read.positive_size, 1000, "requests to send")
    seed: int = flag(read.integer, 0, "seeds the prompts and the arrivals")
    random_input_len: int = flag(read.positive_size, 1024, "tokens of a random prompt", "--input-len")
    random_output_len: int = flag(read.positive_size, 128, "tokens of its reply")
    random_range_ratio: float = flag(
        read.number, 0, "both vary by this share, either way", must_be=Constraint("below 1", lambda ratio: ratio < 1)
    )
    random_prefix_len: int = flag(read.size, 0, "further tokens, with which all prompts begin", metavar="N")
    custom_output_len: int = flag(read.count_or_all, 256, "most tokens of a reply; -1 for each line's output_tokens")
    sharegpt_output_len: int | None = flag(read.positive_size, None, "the same (that of the recorded reply)")
    output_len: int | None = flag(read.positive_size, None, "tokens of a reply, for any dataset")
    skip_chat_template: bool = flag(read.switch, False, "send a custom prompt to /v1/completions as it is")
    disable_shuffle: bool = flag(read.switch, False, "take a file's first prompts, in order")
    oversample: bool = flag(read.switch, True, "send prompts again if a file has too few")

    request_rate: float = flag(_real, math.inf, "arrivals a second", metavar="RATE", must_be=_POSITIVE)
    burstiness: float = flag(_real, 1.0, "1 is Poisson; more is more even", metavar="NUMBER", must_be=_POSITIVE)
    max_concurrency: int | None = flag(read.positive_size, None, "most requests that are open at once")
    num_warmups: int = flag(read.size, 0, "requests to send first, and not to count", metavar="N")

    ignore_eos: bool | None = flag(read.switch, None, "run each reply to its length (on for random prompts)")
    temperature: float | None = _sampling()
    top_p: float | None = _sampling()
    top_k: int | None = flag(read.integer, None, "sent if it is given")
    min_p: float | None = _sampling()
    frequency_penalty: float | None = _sampling()
    presence_penalty: float | None = _sampling()
    repetition_penalty: float | None = _sampling()
    extra_body: dict[str, Any] = flag(read.json_object, {}, "more fields for each request")

    percentile_metrics: str = flag(read.text, "ttft,tpot,itl", f"some of {', '.join(LATENCIES)}", metavar="LIST")
    metric_percentiles: str = flag(read.text, "99", "like 50,90,99", metavar="LIST")
    goodput: Sequence[str] = flag(read.names, (), "count requests within these times: ttft:200", metavar="NAME:MS")
    disable_tqdm: bool = flag(read.switch, False, "show no progress")
    save_result: bool = flag(read.switch, False, "write the results as JSON")
    save_detailed: bool = flag(read.switch, False, "with each request's times and text")
    append_result: bool = flag(read.switch, False, "add them to the file, as one more line")
    result_dir: str | None = flag(read.text, None, "the file's folder", metavar="DIR")
    result_filename: str | None = flag(read.text, None, "its name (from the settings and the time)", metavar="FILE")
    label: str | None = flag(read.text, None, "begins that name, and is saved")
    metadata: Sequence[str] = flag(read.names, (), "more to save", metavar="NAME=VALUE")

    def __post_init__(self) -> None:
        check_flags(self)
        if (self.dataset == "random") == bool(self.dataset_path):
            need = "takes no" if self.dataset_path else "needs a"
            raise InputError(f"--dataset-name {self.dataset} {need} --dataset-path", "dataset_path")
        if self.custom_output_len == 0:
            raise InputError("--custom-output-len should be at least 1, or -1", "custom_output_len")
        if not set(self.metrics) <= set(LATENCIES):
            raise InputError(f"--percentile-metrics takes some of {','.join(LATENCIES)}", "percentile_metrics")
        self.percentiles()
        self.goodput_seconds()
        self.pairs("metadata")

    @property
    def dataset(self) -> str:
        return self.dataset_name or ("custom" if self.dataset_path else "random")

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or (self.endpoint or "").endswith("chat/completions")

    @property
    def metrics(self) -> list[str]:
        return [name.strip() for name in self.percentile_metrics.split(",")]

    def percentiles(self) -> list[float]:
        try:
            values = [read.number(word) for word in self.metric_percentiles.split(",")]
        except ValueError:
            values = []
        if not values or max(values) > 100:
            raise InputError("--metric-percentiles takes numbers from 0 to 100, like 50,90,99", "metric_percentiles")
        return values

    def goodput_seconds(self) -> dict[str, float]:
        try:
            limits = {name: read.number(time) / 1000 for name, time in self.pairs("goodput", ":").items()}
        except ValueError:
            limits = {"": 0}
        if not limits.keys() <= {"ttft", "tpot", "e2el"}:
            raise InputError("--goodput takes ttft, tpot and e2el with milliseconds, like ttft:200", "goodput")
        return limits

    def pairs(self, name: str, separator: str = "=") -> dict[str, str]:
        """The value of a flag that takes names with values."""
        parts = [word.partition(separator) for word in getattr(self, name)]
        if not all(key.strip() and found for key, found, _ in parts):
            raise InputError(f"write each of {flag_name(name)} like NAME{separator}VALUE", name)
        return {key.strip(): value.strip() for key, _, value in parts}
