"""`tonnage as-vllm`: run a program in which `import vllm` and the command `vllm` give Tonnage."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from tonnage.core.errors import InputError

# It holds a package and a script named vllm, on no path but the command's, so installing Tonnage hides no real vLLM.
SHIM_FOLDER = Path(__file__).with_name("shim")
_USAGE = "usage: tonnage as-vllm COMMAND...\n\nRun a Python program, and its children, with Tonnage in vLLM's place."


def run(words: Sequence[str]) -> int:
    """The command takes over this process, so its signals and its exit status are its own."""
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    command = list(words[1:] if words[:1] == ["--"] else words)
    if not command or not command[0]:
        raise InputError("name a command, as in `tonnage as-vllm swift deploy --infer_backend vllm ...`")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SHIM_FOLDER), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(SHIM_FOLDER / "bin"), *os.get_exec_path()]),
        "TONNAGE_PYTHON": sys.executable,
    }
    ignored = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        signal.signal(signal.SIGPIPE, ignored)
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None
