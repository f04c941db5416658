"""Child processes that run a module of Tonnage's, and talk to their parent over a socket."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping


def start_child(
    module: str, *arguments: str, stdin: int = subprocess.DEVNULL, environment: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns it, and our end of the socket. The descriptor of its own end is its last argument.

    Its own process group keeps a terminal's Ctrl-C for the parent to handle.
    """
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **(environment or {})}
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", module, *arguments, str(theirs.fileno())]
        try:
            return subprocess.Popen(
                command, stdin=stdin, env=variables, pass_fds=[theirs.fileno()], process_group=0
            ), ours
        except OSError:
            ours.close()
            raise


def stop_child(process: subprocess.Popen[bytes]) -> str:
    """Kill it, unless it has ended. Returns how it ended."""
    process.kill()
    try:
        status = process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        return "is stuck in the kernel, on a disk or a driver"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL; if the system ran out of memory, lower --memory-limit"
    return f"ended on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
