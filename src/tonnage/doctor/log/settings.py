"""Parses an engine's settings from the lines in which it repeats them: its header, or its command line."""

import re

# Ours, and the engines' own names for each.
_NAMES = {
    "model": ("model", "model_tag", "model_path", "model_id_or_path"),
    "max_model_len": ("max_seq_len", "max_model_len", "context_length"),
    "tensor": ("tensor_parallel_size", "tp_size"),
    "pipeline": ("pipeline_parallel_size", "pp_size"),
    "utilization": ("gpu_memory_utilization", "mem_fraction_static"),
    "max_num_seqs": ("max_num_seqs", "max_running_requests"),
    "batched_tokens": ("max_num_batched_tokens", "chunked_prefill_size"),
    "chunked": ("enable_chunked_prefill", "chunked_prefill_enabled"),
    "enforce_eager": ("enforce_eager", "disable_cuda_graph"),
    "kv_cache_memory_bytes": ("kv_cache_memory_bytes", "kv_cache_memory"),
    "device": ("device_config",),
    **{name: (name,) for name in ("dtype", "kv_cache_dtype", "quantization", "block_size", "swap_space")},
    **{name: (name,) for name in ("cpu_offload_gb", "image_input_type")},
}
# Markdown eats underscores.
_OURS = {theirs.replace("_", ""): ours for ours, names in _NAMES.items() for theirs in names}
_PAIR = re.compile(r"""(?<![\w-])(\w{1,40})(?:=|['"]: ?)(?:'([^']{0,500})'|"([^"]{0,500})"|([\w.-]{1,40}))""")
_FLAG = re.compile(r"(?<!\S)--([a-z][\w-]{1,40})(?:[ =]+(?!-)['\"]?([^\s'\"`]{1,500}))?|(?<!\S)-(tp|pp)[ =](\d)")
_SHORT = {"tp": "tensor", "pp": "pipeline"}
_VERSION = re.compile(r"(?:engine\(v|serverversionv?)(\d{1,3}\.\d{1,3}(?:\.\d{1,3}|\.?(?:post|dev|rc)\d{1,9}){0,4})")

# What is left of a setting after a line break within it.
_CONTINUES = re.compile(r"\S*[=,'\")}]|\S+$")

LOADING = re.compile(r"Starting to load model +([^\n]{1,500}?)\.\.\.")
COMMAND = re.compile(
    r"vllm serve +|vllm\.entrypoints\.[\w.]{1,40}server +|sglang\.launch_server +|sglang serve +"
    r"|vllm/vllm-openai[\w:.-]{0,60} +(?=[\\-]|[\w.-]{0,99}/)"
    r"|(?P<wrapper>python[\d.]{0,4} +[\w./]{0,200}server_vllm\.py|swift (?:deploy|infer)|xinference-local) +(?=[\\-])"
)


def header_text(text: str) -> str:
    """A header, which may be wrapped, on one line."""
    first, *others = text.split("\n")
    return first + "".join(line if _CONTINUES.match(line) else f" {line}" for line in others)


def command_text(text: str) -> str:
    """On one line, the command that the text begins within. It goes on after a backslash, in JSON, or with a flag."""
    command, *others = COMMAND.split(text, maxsplit=1)[0].split("\n")
    for line in others:
        goes_on = command.rstrip().endswith("\\") or command.count("{") > command.count("}")
        if not goes_on and not re.match(r" *--[a-z]", line):
            break
        command = " ".join([command.rstrip().removesuffix("\\"), line.strip()])
    return command.strip()


def read_settings(header: str) -> dict[str, str]:
    """The first value counts, as nested configs reuse names."""
    settings: dict[str, str] = {}
    if version := _VERSION.search(re.sub(r"\s", "", header[:400])):
        settings["version"] = version[1]
    for key, *values in _PAIR.findall(header):
        value = "".join(values)
        if (name := _OURS.get(key.replace("_", ""))) and value not in ("None", ""):
            settings.setdefault(name, value)
    return settings


def read_command(text: str) -> dict[str, str]:
    """`text` holds the words after the program's name."""
    first = re.match(r" *['\"]?([\w/~.][^\s'\"`]{0,500})", text)
    is_prose = first and "/" not in first[1] and re.match(r" +[^-\s]", text[first.end() :])
    settings = {"model": first[1]} if first and not is_prose else {}
    for key, value, short, size in _FLAG.findall(text):
        if name := _SHORT.get(short or key) or _OURS.get(re.sub("^vllm|[-_]", "", key)):
            settings[name] = size or value or "True"
    return settings
