"""Memory allowances for the interpreter, the libraries and the tokenizer. These are stated, not derived."""

from tonnage.core.sizes import GIB, KIB, MIB
from tonnage.planner.hardware.detect import Hardware

# Measured on a server under load: the interpreter with its libraries, and the tokenizer's tables. Those take more while
# they load, but less than the weights, which are not there yet.
INTERPRETER_BYTES = 80 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 512
# An encoder with so large a vocabulary usually has XLM-RoBERTa's, a Unigram model whose trie takes 1,180 bytes a token.
_UNIGRAM_TOKENS, _UNIGRAM_BYTES_PER_TOKEN = 200_000, 1280
# What a process that has made its plan still has to import and start.
_STILL_TO_START_BYTES = 44 * MIB
# A process that renders chat templates, between renders. It measures 18 MiB, and 21.5 with Gemma 4's.
RENDERER_BYTES = 22 * MIB
# Steps that a loop in a process of its own has sent, and the front end has not recorded: 1 MiB of pickles, as objects.
IN_FLIGHT_BYTES = 16 * MIB

# The first is measured, with the CPU-only build; the second is an estimate for the usual one, with its CUDA libraries.
_CPU_ONLY_TORCH_BYTES, _TORCH_BYTES = 200 * MIB, 560 * MIB
# Beyond torch: a model's classes, the parts of torch and Triton that they import, and the code that a first forward
# pass touches. It measures 210 MiB with transformers 5.27 and torch 2.13.
TRANSFORMERS_BYTES = 240 * MIB
# What Ray adds to each rank. Its own services are not ours to count.
RAY_BYTES = 100 * MIB

# Not measured, but taken from public logs: what torch, Triton and the CUDA libraries hold on the host; the CUDA context
# with the libraries' workspaces; and NCCL's buffers. What is measured at start may raise the last two.
CUDA_HOST_BYTES = 2 * GIB
CUDA_CONTEXT_BYTES = 560 * MIB
NCCL_BYTES = 512 * MIB

# For a draft model. On the host: its threads, its staged buffers, and the records of its pages and sequences. On a GPU,
# not measured: a second set of the libraries' workspaces, and the code of its kernels.
DRAFT_HOST_BYTES, CUDA_DRAFT_BYTES = 16 * MIB, 96 * MIB


def torch_bytes(cpu_only_build: bool) -> int:
    """For a process that computes on a CPU."""
    return _CPU_ONLY_TORCH_BYTES if cpu_only_build else _TORCH_BYTES


def request_reserve_bytes(context: int, host_budget_bytes: int, weight_bytes: int, image_bytes: int) -> int:
    """At least one request of the whole context, with logprobs; more where the host has room.

    64 MiB holds a grammar's tables beside ordinary traffic, and 512 MiB some thousands of short requests at once.
    """
    least = 32 * MIB + min(context * KIB, 256 * MIB + context * 64)
    wanted = min(max(512 * MIB, (host_budget_bytes - weight_bytes) // 16), GIB) + image_bytes
    return max(least, min(host_budget_bytes // 10, 64 * MIB), min(host_budget_bytes // 16, wanted))


def loop_process_bytes(hardware: Hardware, vocab_size: int) -> int:
    """The loop's process, without a rank's libraries. It holds what the server's does, but has no renderer."""
    return server_bytes(hardware, 0, vocab_size) - RENDERER_BYTES + IN_FLIGHT_BYTES


def server_bytes(hardware: Hardware, library_bytes: int, vocab_size: int, *, is_encoder: bool = False) -> int:
    """The process that takes requests, with these libraries, and its renderer; more, if it already holds more."""
    token_bytes = (
        _UNIGRAM_BYTES_PER_TOKEN if is_encoder and vocab_size >= _UNIGRAM_TOKENS else _TOKENIZER_BYTES_PER_TOKEN
    )
    process_bytes = max(INTERPRETER_BYTES + library_bytes, hardware.process_bytes + _STILL_TO_START_BYTES)
    return process_bytes + RENDERER_BYTES + token_bytes * vocab_size
