"""`tonnage serve` on the fake core, as a process, for tests of signals and exit statuses."""

import argparse
import signal
import sys
import time
from dataclasses import replace

from tests.support.fake_core import FakeCore, counts, fake_model
from tonnage.config.server_args import ServerArgs
from tonnage.core.sequences import SequenceInput
from tonnage.server.run import serve_model

COMMAND = (sys.executable, "-m", "tests.support.fake_server")
FATAL_PROMPT = [13]
ENDLESS_PROMPT = [14]  # its step never ends


def main() -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    parser = ServerArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--load-seconds", type=float, default=0)
    args = parser.parse_args()

    def script(seq_input: SequenceInput):
        if list(seq_input.prompt) == FATAL_PROMPT:
            core.failure = RuntimeError("a kernel failed")
        if list(seq_input.prompt) == ENDLESS_PROMPT:
            core.step_seconds = 3600
            print("Stuck", flush=True)
        return counts(seq_input)

    def load() -> FakeCore:
        print("Loading", flush=True)
        time.sleep(args.load_seconds)
        return core

    core = FakeCore(script, step_seconds=0.02)
    return serve_model(lambda: replace(fake_model(), load_core=load), ServerArgs.from_cli_args(args))


if __name__ == "__main__":
    sys.exit(main())
