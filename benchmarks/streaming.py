"""What a streamed token costs the engine's loop, on a thread and in a process: `python -m benchmarks.streaming`.

The real server runs on the tests' fake core, whose step sleeps as a GPU's would. The cost is the time by which a step
is longer when its requests stream than when they do not, divided among its tokens.
"""

import re
import sys
import time
from dataclasses import replace

from tests.support.fake_core import FakeCore, fake_model
from tests.support.http_client import Client
from tests.support.server_process import ServerProcess
from tests.support.tiny_tokenizer import byte_level
from tonnage.config.server_args import ServerArgs
from tonnage.engine.loop.link import Start
from tonnage.engine.loop.loop_process import LoopProcess
from tonnage.server.run import serve_model
from tonnage.text.tokenizer.base import Tokenizer

STEP_SECONDS = 0.006  # Llama 8B's decode step on an H100
TOKENS = 150


def load_core(_: Tokenizer | None = None) -> FakeCore:
    return FakeCore(step_seconds=STEP_SECONDS)


def serve(form: str) -> None:
    model = fake_model(load_core())
    if form == "process":
        model = replace(model, start_loop=lambda emit: LoopProcess().start(Start(byte_level, load_core), emit))
    serve_model(lambda: model, ServerArgs(port=0))


def decode_seconds(client: Client) -> float:
    """Of all requests so far, by the loop's own clock."""
    metrics = client.request("/metrics").content.decode()
    return float(re.findall(r"^vllm:request_decode_time_seconds_sum\S* (\S+)", metrics, re.MULTILINE)[0])


def step_seconds(client: Client, requests: int, stream: bool) -> float:
    """The replies wait in their sockets until all have ended, so that this process takes no core meanwhile."""
    before, body = decode_seconds(client), {"prompt": "one", "max_tokens": TOKENS, "temperature": 0, "stream": stream}
    connections = [client.send("/v1/completions", body) for _ in range(requests)]
    time.sleep(TOKENS * STEP_SECONDS)
    while client.json("/load")["server_load"]:
        time.sleep(0.2)
    for connection in connections:
        connection.getresponse().read()
        connection.close()
    return (decode_seconds(client) - before) / requests / (TOKENS - 1)


def main() -> None:
    print("loop     requests  step, not streamed  step, streamed  a streamed token")
    for form in ("thread", "process"):
        command = (sys.executable, "-c", f"from benchmarks.streaming import serve; serve({form!r})")
        with ServerProcess(command=command) as server:
            client = server.client()
            for requests in (64, 256):
                whole, streamed = (step_seconds(client, requests, stream) for stream in (False, True))
                cost_us = (streamed - whole) / requests * 1e6
                print(f"{form:<9}{requests:>8}{whole * 1e3:>17.2f} ms{streamed * 1e3:>13.2f} ms{cost_us:>15.1f} us")


if __name__ == "__main__":
    main()
