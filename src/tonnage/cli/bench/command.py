"""`tonnage bench serve`: a load test of any server that has OpenAI's routes."""

import asyncio
import contextlib
import json
import logging
import math
import os
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tonnage.cli.api_client import Server, ServerError
from tonnage.cli.bench.args import SECTIONS, BenchArgs
from tonnage.cli.bench.load import LoadGenerator, Outcome, arrival_times
from tonnage.cli.bench.prompts import Prompt, load_tokenizer, make_prompts, warmup_prompts
from tonnage.cli.bench.report import details, render, summarize
from tonnage.cli.parser import FlagParser
from tonnage.cli.progress import progress
from tonnage.config.flag_table import add_flags, parsed_values
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.process import allow_many_open_files
from tonnage.core.terminal import printable

logger = logging.getLogger("tonnage")

_SHOWN_ERRORS = 5


def run(words: Sequence[str]) -> int:
    args = _read_args(words)
    host = f"[{args.host}]" if ":" in args.host.strip("[]") else args.host
    server = Server(args.base_url or f"{host}:{args.port}", args.api_key, args.pairs("header"), insecure=args.insecure)
    path = args.endpoint or ("/v1/chat/completions" if args.is_chat else "/v1/completions")
    if server.url.path.endswith("/v1"):  # as OpenAI's clients take a base URL
        path = path.removeprefix("/v1")
    cards = _await_models(server, re.sub(r"(/chat)?/[^/]*$", "/models", path), args.ready_check_timeout_sec)
    if not (model := args.served_model_name or args.model or next((card["id"] for card in cards), None)):
        raise InputError(f"{server.shown} lists no models: give --model", "model")
    root = next((card.get("root") for card in cards if card["id"] == model), None)
    source = str(args.tokenizer or (args.served_model_name and args.model) or root or model)
    destination = _result_path(args, model)

    text, draws = load_tokenizer(args, source), random.Random(args.seed)
    prompts = make_prompts(args, text, draws)
    arrivals = arrival_times(len(prompts), args.request_rate, args.burstiness, draws)
    allow_many_open_files()
    logger.info("%s", f"Sending {len(prompts):,} requests for {printable(model)} to {server.shown}")
    generator = LoadGenerator(args, server, path, model)
    outcomes, seconds = asyncio.run(
        _measure(args, generator, warmup_prompts(args, text, prompts[0]), prompts, arrivals)
    )

    result = summarize(args, outcomes, seconds)
    _warn_of(outcomes)
    if result["completed"]:
        print(render(args, result))
    if destination:
        settings = _settings(args, args.model or model, source if text else None, len(prompts))
        _save(destination, settings | result | (details(outcomes) if args.save_detailed else {}), args.append_result)
    if not result["completed"]:
        raise TonnageError("every request failed")
    return 0


def _read_args(words: Sequence[str]) -> BenchArgs:
    if words[:1] not in (["serve"], ["-h"], ["--help"]):
        raise InputError("the benchmark is `tonnage bench serve`, which tests a running server")
    parser = FlagParser("bench serve", "Put a server under load, and report its throughput and latency.")
    parser.usage = "%(prog)s [flags]"
    add_flags(BenchArgs, parser, SECTIONS)
    return BenchArgs(**parsed_values(BenchArgs, parser.parse_flags(words[1:] if words[0] == "serve" else words)))


def _await_models(server: Server, path: str, seconds: float) -> list[dict[str, Any]]:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return server.models(path)
        except ServerError as error:
            if error.status in (401, 403) or time.monotonic() >= deadline:
                raise
        time.sleep(1)


async def _measure(
    args: BenchArgs, generator: LoadGenerator, warmups: list[Prompt], prompts: list[Prompt], arrivals: list[float]
) -> tuple[list[Outcome], float]:
    try:
        if warmups:
            await generator.run(warmups, [0] * len(warmups), lambda: None)
        with contextlib.nullcontext(lambda: None) if args.disable_tqdm else progress(len(prompts)) as advance:
            start = time.perf_counter()
            outcomes = await generator.run(prompts, arrivals, advance)
            return outcomes, time.perf_counter() - start
    finally:
        await generator.close()


def _warn_of(outcomes: Sequence[Outcome]) -> None:
    for error, count in Counter(each.error for each in outcomes if each.error).most_common(_SHOWN_ERRORS):
        logger.warning("%d failed: %s", count, error)
    if any(not (each.error or each.has_usage) for each in outcomes):
        logger.warning("The server reports no usage, so each event of a reply counts as one token")


def _result_path(args: BenchArgs, model: str) -> Path | None:
    """Checked before the test, whose results would otherwise be lost."""
    if not (args.save_result or args.append_result):
        return None
    concurrency = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    name = f"{args.label or args.backend}-{args.request_rate}qps{concurrency}-{model.rpartition('/')[2]}-{_now()}.json"
    path = Path(args.result_dir or "", args.result_filename or re.sub(r"[^\w.+-]", "_", name)).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: choose another --result-filename or --result-dir")
        if args.dataset_path and path.resolve() == Path(args.dataset_path).expanduser().resolve():
            raise InputError(f"{path} is the dataset: choose another --result-filename")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def _settings(args: BenchArgs, model: str, tokenizer: str | None, prompts: int) -> dict[str, Any]:
    return args.pairs("metadata") | {
        "schema": 1,
        "date": _now(),
        "backend": args.backend,
        "endpoint_type": args.backend,
        "label": args.label,
        "model_id": model,
        "tokenizer_id": tokenizer,
        "num_prompts": prompts,
        "request_rate": "inf" if math.isinf(args.request_rate) else args.request_rate,
        "burstiness": "inf" if math.isinf(args.burstiness) else args.burstiness,
        "max_concurrency": args.max_concurrency,
    }


def _save(path: Path, result: dict[str, Any], append: bool) -> None:
    try:
        with path.open("a+b" if append else "wb") as file:
            if append and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # vLLM ends its last result without one
            file.write(json.dumps(result).encode() + b"\n")
    except OSError as error:
        raise TonnageError(f"cannot write {path}: {error.strerror}") from None
    logger.info("Saved the results in %s", printable(str(path)))


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")
