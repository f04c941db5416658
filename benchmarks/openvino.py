"""OpenVINO GenAI as a peer. It runs in an environment of its own, and is driven over a pipe."""

import json
import subprocess
from pathlib import Path

from benchmarks.peer_tools import PEERS, model_folder, output_of, virtual_environment
from benchmarks.workloads import THREADS, Workload, random_prompt

_FORMATS = {"16-bit": ("fp16",), "int8": ("int8",), "int4": ("int4", "--group-size", "64")}


class OpenVino:
    name = "OpenVINO"

    def __init__(self, model: str, precision: str) -> None:
        tools = virtual_environment("openvino", "openvino-genai", "optimum-intel", "nncf")
        folder = PEERS / f"{model.rpartition('/')[2]}-openvino-{precision}"
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial")
            export = ("export", "openvino", "--task", "text-generation-with-past", "--model", model_folder(model))
            output_of(tools / "optimum-cli", *export, "--weight-format", *_FORMATS[precision], "--", partial)
            partial.rename(folder)
        command = [tools / "python", "-P", Path(__file__).with_name("openvino_worker.py"), folder, str(THREADS)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.measure(Workload(8, 2))

    def measure(self, work: Workload) -> float:
        assert self._process.stdin and self._process.stdout
        prompts = [random_prompt(work.prompt) for _ in range(work.requests)]
        decoding = work.requests == 1 and work.new
        print(
            json.dumps([prompts, work.new + 1 if decoding else max(1, work.new)]), file=self._process.stdin, flush=True
        )
        step_seconds = json.loads(self._process.stdout.readline())
        return work.new / sum(step_seconds[-work.new :]) if decoding else work.tokens / sum(step_seconds)

    def close(self) -> None:
        self._process.communicate("")
