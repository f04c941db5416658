"""`tonnage run-batch`: answers a file of requests in OpenAI's batch format."""

import argparse
import asyncio
import dataclasses
import logging
import signal
from collections.abc import Coroutine, Sequence
from typing import IO, TYPE_CHECKING, Any

from tonnage.cli.batch.files import is_url, local_output, open_input, shown, upload
from tonnage.cli.command_line import CommandLine, read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.cli.progress import progress
from tonnage.config import flag_values as read
from tonnage.config.flag_table import Flag
from tonnage.config.log_settings import configure_log
from tonnage.core.errors import TonnageError
from tonnage.core.log import TimedFormatter, show_log

if TYPE_CHECKING:
    from tonnage.server.batch.results import ResultFile
    from tonnage.server.serving.state import ServerState

logger = logging.getLogger("tonnage")


def run(words: Sequence[str]) -> int:
    show_log(TimedFormatter())
    command = _read_command(words)
    configure_log(command.server)

    from tonnage.server.batch.requests import survey  # after parsing, so that --help and a typo answer at once
    from tonnage.server.batch.results import ResultFile, settings_digest

    flags = command.flags
    path = local_output(flags.output_file, flags.output_tmp_dir)
    with (
        open_input(flags.input_file, flags.output_tmp_dir) as file,
        ResultFile(path, settings_digest(command.engine, command.server), file) as results,
    ):
        total = results.resume(survey(file, shown(flags.input_file)))
        if not total:
            logger.warning("%s has no requests", shown(flags.input_file))
        elif results.written == total:
            logger.info("Nothing is left to run: an earlier run answered every request")
        elif results.written:
            logger.info("%s", f"Going on after the {results.written:,} results in {shown(path)}")
        if results.written < total:
            _answer(command, file, results, total)
        if is_url(flags.output_file):
            upload(path, flags.output_file)
    summary = f"{shown(flags.output_file)} has all {total:,} results"
    if results.failed:
        logger.warning("%s", f"{summary}; {results.failed:,} of the requests failed")
    else:
        logger.info("%s", summary)
    return 0


def _read_command(words: Sequence[str]) -> CommandLine:
    parser = FlagParser("run-batch", "Answer a file of requests in OpenAI's batch format. A stopped run goes on.")
    parser.usage = "%(prog)s -i FILE -o FILE --model MODEL [flags]"
    parser.add_argument("-i", "--input-file", metavar="FILE", help="one request on each line: a path, a URL, or -")
    parser.add_argument("-o", "--output-file", metavar="FILE", help="the results, in order: a path, a URL, or -")
    parser.add_argument("--output-tmp-dir", metavar="DIR", help="for a download, and for results that await an upload")
    parser.add_argument("--max-inflight", metavar="N", help="most requests in the engine (twice --max-num-seqs)")
    parser.add_argument("--enable-metrics", action=argparse.BooleanOptionalAction, help="serve them on --host, --port")
    command = read_command_line(parser, words)
    flags = command.flags
    if not (flags.input_file and flags.output_file):
        parser.error("name the requests with -i FILE, and the results with -o FILE")
    inflight = 2 * command.engine.max_num_seqs if flags.max_inflight is None else flags.max_inflight
    flags.max_inflight = Flag(read.positive_size).check("max_inflight", inflight)
    return command


def _answer(command: CommandLine, file: IO[bytes], results: "ResultFile", total: int) -> None:
    from tonnage.engine.async_engine import AsyncLLMEngine
    from tonnage.engine.startup.load import prepare_model
    from tonnage.server.batch.runner import BatchRunner
    from tonnage.server.serving.state import ServerState

    engine = AsyncLLMEngine(prepare_model(command.engine))
    refusals = logging.getLogger("tonnage.server.http.errors")
    refusals.setLevel(logging.ERROR)  # the runner logs each reason, with its line
    try:
        server = ServerState(engine, dataclasses.replace(command.server, api_key=()))
        if command.flags.enable_metrics:
            _serve_metrics(server)
        runner = BatchRunner(server, results, command.flags.max_inflight)
        with progress(total, results.written) as advance:
            asyncio.run(_until_signal(runner.run(file, shown(command.flags.input_file), advance)))
    except asyncio.CancelledError:
        logger.warning("%s", results.stopped("Interrupted"))
        raise KeyboardInterrupt from None  # the process ends without waiting for a step
    except TonnageError:
        engine.shutdown()
        raise
    finally:
        refusals.setLevel(logging.NOTSET)
    engine.shutdown()


async def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await task


def _serve_metrics(server: "ServerState") -> None:
    from prometheus_client import start_http_server

    host, port = server.server_args.host, server.server_args.port
    try:
        start_http_server(port, host, server.registry)
    except OSError as error:
        raise TonnageError(f"cannot serve metrics on {host}:{port} ({error.strerror}): choose another --port") from None
