"""A real `tonnage serve` in a session of its own, on a free loopback port."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from tests.support.http_client import Client, wait_until

SERVE = (sys.executable, "-m", "tonnage", "serve")


class ServerProcess:
    def __init__(self, *arguments: object, command: tuple[str, ...] = SERVE) -> None:
        free_port = () if "--port" in arguments else ("--port", "0")
        self._command = [*command, *free_port, *map(str, arguments)]

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=Path(__file__).parents[2],
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, pattern: str) -> re.Match[str]:
        wait_until(lambda: re.search(pattern, self.log()) or self.process.poll() is not None, seconds=300)
        match = re.search(pattern, self.log())
        assert match, f"the server exited with {self.process.returncode}:\n{self.log()}"
        return match

    def client(self) -> Client:
        """Waits until the model is loaded."""
        return Client(int(self.wait_for(r"Serving .* at https?://127\.0\.0\.1:(\d+)")[1]))

    def pids(self) -> list[int]:
        """The server and its descendants, while they live."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _parent, _group, session, *_ = stat.read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return found

    def peak_bytes(self) -> int:
        """As the kernel saw it, not as the server reports it."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)
