"""`tonnage serve`: take the port, load the model, serve until told to stop."""

import gc
import logging
import os
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tonnage.config.engine_args import EngineArgs
from tonnage.config.log_settings import configure_log
from tonnage.config.server_args import ServerArgs
from tonnage.core.log import log_without_blocking
from tonnage.core.process import allow_many_open_files
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.engine.inputs.served_model import ServedModel
from tonnage.engine.startup.load import prepare_model
from tonnage.server.http.listener import address, listen, tls_context
from tonnage.server.serving.parser_flags import with_tool_parser

if TYPE_CHECKING:
    from tonnage.server.http_server import HttpServer

logger = logging.getLogger("tonnage")


def serve(engine_args: EngineArgs, server_options: ServerArgs) -> int:
    """Returns the exit status. Call it on the main thread, since it handles SIGTERM and SIGINT."""
    return serve_model(lambda: prepare_model(engine_args, for_server=True), server_options)


def serve_model(prepare: Callable[[], ServedModel], server_args: ServerArgs) -> int:
    configure_log(server_args)
    allow_many_open_files()
    tls = tls_context(server_args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with listen(server_args) as listener:
            return _load_and_serve(prepare(), listener, server_args, tls)
    except KeyboardInterrupt:
        with log_without_blocking():
            logger.info("Stopped before the model had loaded")
        os._exit(0)  # a download or a load cannot be interrupted, and has nothing that outlives the process


def _load_and_serve(
    model: ServedModel, listener: socket.socket, server_args: ServerArgs, tls: ssl.SSLContext | None
) -> int:
    server_args = with_tool_parser(server_args, model.reasoning_parser, model.chat_template)  # it may refuse
    loading = ThreadPoolExecutor(1).submit(AsyncLLMEngine, model)
    from tonnage.server.http_server import HttpServer  # the web libraries load while the weights do

    server = HttpServer(loading.result(), server_args, tls)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # a full collection then skips the libraries' objects, and stalls no stream
    threading.Thread(target=_exit_when_overdue, args=(server,), name="tonnage-watchdog", daemon=True).start()
    with log_without_blocking():
        page = "" if server_args.uds else " (open it in a browser for the live page)"
        logger.info("Serving %s at %s%s", model.config.served_model_name, address(listener, server_args), page)
        if model.plan.gpu_warning:  # again, as the last line of the start
            logger.warning("%s", model.plan.gpu_warning)
        server.run([listener])
    return int(server.engine_died)


def _exit_when_overdue(server: "HttpServer") -> None:
    """A step, a tokenizer or a fetch cannot be interrupted, and has nothing that outlives the process."""
    while not server.is_overdue:
        time.sleep(0.25)
    os._exit(int(server.engine_died))
