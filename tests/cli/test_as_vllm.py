"""`tonnage as-vllm`, and the calls that ms-swift, Xinference and functionary make through it."""

import argparse
import asyncio
import importlib.metadata
import inspect
import logging
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from fastapi import FastAPI

from tests.support.fake_core import FakeCore, fake_model, says
from tests.support.tiny_tokenizer import save_tokenizer, tokens_of
from tonnage.cli.as_vllm import SHIM_FOLDER
from tonnage.cli.main import main

PROMPT = {"prompt_token_ids": tokens_of("Hello")}


@pytest.fixture
def vllm(monkeypatch):
    """The shim, over a model that says " one two three" and takes whatever arguments the wrapper made."""

    def prepare(args):
        args.to_options()
        given = {each.name: getattr(args, each.name) for each in fields(args)} | {"max_model_len": 1024}
        return fake_model(FakeCore(says(" one two three")), **given)

    monkeypatch.setattr("tonnage.engine.startup.load.prepare_model", prepare)
    monkeypatch.setattr(logging.getLogger("tonnage"), "handlers", [])  # the shim sets both, and this undoes it
    monkeypatch.setattr(logging.getLogger("tonnage"), "propagate", True)
    monkeypatch.syspath_prepend(SHIM_FOLDER)
    yield __import__("vllm")
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


async def gather(outputs):
    return [output async for output in outputs]


@pytest.mark.slow
def test_only_the_command_and_its_children_see_the_shim_and_it_wins_over_a_real_vllm(tmp_path):
    assert find_spec("vllm") is None
    (tmp_path / "vllm.py").write_text("raise SystemExit('the real one')")
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    program = "import vllm, tonnage, neighbour; print(vllm.LLM is tonnage.LLM); exit(neighbour.STATUS)"
    command = [sys.executable, "-m", "tonnage", "as-vllm", "sh", "-c", '"$0" -c "$1"', sys.executable, program]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("True\n", "", 7)


def test_a_python_without_tonnage_is_told_so():
    command = [sys.executable, "-S", "-c", "import vllm"]
    done = subprocess.run(command, env={"PYTHONPATH": str(SHIM_FOLDER)}, capture_output=True, text=True)
    assert "install it for" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a command"), (["--", "./no/such"], "cannot run './no/such'")]
)
def test_a_missing_command_is_one_line(capsys, words, message):
    assert main(["as-vllm", *words]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_log_is_shown_whatever_the_program_does_with_its_own():
    program = "import logging, vllm; logging.basicConfig(handlers=[logging.NullHandler()])\n"
    program += "vllm.EngineArgs(model='fake', block_size=16).to_options()"
    done = subprocess.run([sys.executable, "-c", program], env={"PYTHONPATH": str(SHIM_FOLDER)}, capture_output=True)
    assert b"Ignoring flags" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "vllm serve",
        '"$0" -m vllm.entrypoints.openai.api_server --model',
        '"$0" -c "from vllm.entrypoints.cli.main import main; exit(main())" serve',
    ],
)
def test_vllms_ways_to_start_a_server_reach_tonnage_serve(line):
    command = [sys.executable, "-m", "tonnage", "as-vllm", "sh", "-c", f"{line} m --port http", sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "tonnage: error: --port 'http': it should be a whole number\n")


def test_what_evaluation_scripts_import(vllm):
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.entrypoints.chat_utils import resolve_hf_chat_template

    assert importlib.metadata.version("vllm") == vllm.__version__
    assert resolve_hf_chat_template(SimpleNamespace(chat_template=None), None, None, model_config=None) is None
    llm = vllm.LLM("fake")
    llm.cycle, engine = llm, weakref.ref(llm.llm_engine)
    del llm
    cleanup_dist_env_and_memory()
    assert engine() is None


def test_a_programs_own_parser_takes_vllms_spellings(vllm):
    from vllm.utils import FlexibleArgumentParser

    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(description="mine"))
    parser.add_argument("--top_k", type=int)
    words = ["--model", "m", "--max_model_len=8k", "--hf-overrides.a", "1", "--top_k", "3", "--cpu-offload", "2"]
    flags, others = parser.parse_known_args([*words, "--not_mine"])
    args = vllm.EngineArgs.from_cli_args(flags)
    assert (args.max_model_len, args.hf_overrides, args.cpu_offload_gb) == (8000, {"a": 1}, 2)
    assert (flags.top_k, others) == (3, ["--not_mine"])
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--not_mine"])


def test_ms_swift(vllm):
    from vllm.engine import async_llm_engine
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    with pytest.raises(ImportError):
        from vllm.v1.worker import gpu_worker  # noqa: F401
    assert "task" in inspect.signature(PoolingParams).parameters
    flags = {"dtype": "bfloat16", "gpu_memory_utilization": 0.9, "max_model_len": None, "max_num_seqs": 256}
    flags |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "distributed_executor_backend": None}
    flags |= dict.fromkeys(["disable_log_stats", "disable_custom_all_reduce", "trust_remote_code"], True)
    flags |= dict.fromkeys(["enforce_eager", "enable_expert_parallel", "enable_sleep_mode"], False)
    engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(model="fake", load_format="auto", **flags))
    params = vllm.SamplingParams(max_tokens=9, top_k=-1, n=2, best_of=None, seed=None, logprobs=1)
    params.output_kind, params.stop, params.stop_token_ids = RequestOutputKind.FINAL_ONLY, [" three"], []
    engine.add_request("0", PROMPT, params)
    results = []
    while engine.has_unfinished_requests():
        results += engine.step()
    assert [output.token_ids for output in results[0].outputs] == [tokens_of(" one two three")] * 2
    positions = results[0].outputs[0].logprobs[-2:]
    for position in positions:  # it rewrites them in place
        position.update({token: entry.logprob for token, entry in position.items()})
    assert [list(position.values()) for position in positions] == [[-0.5]] * 2

    args = vllm.AsyncEngineArgs(model="fake", disable_log_requests=True, **flags)
    engine = async_llm_engine.AsyncLLMEngine.from_engine_args(args)
    params = vllm.SamplingParams(structured_outputs=StructuredOutputsParams(regex=" one two"))
    last = asyncio.run(gather(engine.generate(PROMPT, params, "1")))[-1].outputs[0]
    last.delta_text, last.is_finished = "", last.finished()
    assert last.token_ids == tokens_of(" one two") and last.is_finished and not hasattr(engine, "engine")
    engine.shutdown()


def test_xinference(vllm):
    from vllm import envs  # noqa: F401
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.engine.async_llm_engine import AsyncLLMEngine
    from vllm.lora.request import LoRARequest
    from vllm.outputs import RequestOutput
    from vllm.v1.engine.exceptions import EngineDeadError

    assert int(vllm.__version__.split(".")[1]) >= 21
    flags = {"enable_lora": False, "max_loras": 0, "tokenizer_mode": "auto", "trust_remote_code": True}
    flags |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "block_size": 16, "gpu_memory_utilization": 0.9}
    flags |= {"max_num_seqs": 256, "quantization": None, "max_model_len": None, "scheduling_policy": "fcfs"}
    with ThreadPoolExecutor(1) as worker:
        engine = worker.submit(AsyncLLMEngine.from_engine_args, AsyncEngineArgs(model="fake", **flags)).result()

    async def serve():
        await engine.check_health()
        assert (engine.model_config.max_model_len, await engine.get_supported_tasks()) == (1024, ("generate",))
        prompt = vllm.TokensPrompt(prompt_token_ids=engine.get_tokenizer()("Hello").input_ids)
        params = vllm.SamplingParams(stop=" three", stop_token_ids=None, top_k=-1)
        last = (await gather(engine.generate(prompt, params, "0", lora_request=None)))[-1]
        assert isinstance(last, RequestOutput) and last.finished and last.prompt_token_ids == prompt["prompt_token_ids"]
        assert (last.outputs[0].text, last.outputs[0].stop_reason) == (" one two", " three")
        with pytest.raises(ValueError, match="--enable-lora"):
            await gather(engine.generate(prompt, params, "1", lora_request=LoRARequest("a", 1, "path")))
        await engine.abort("0")
        engine.shutdown()
        with pytest.raises(EngineDeadError):
            await engine.check_health()

    asyncio.run(serve())


def test_functionary(vllm, tmp_path):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.engine.async_llm_engine import AsyncLLMEngine
    from vllm.entrypoints.openai.api_server import mount_metrics
    from vllm.entrypoints.openai.protocol import ModelCard, ModelList, ModelPermission
    from vllm.inputs import TokensPrompt
    from vllm.logger import init_logger
    from vllm.sampling_params import SamplingParams
    from vllm.transformers_utils.tokenizer import get_tokenizer
    from vllm.utils import AtomicCounter, random_uuid

    save_tokenizer(tmp_path)
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--lora-modules", nargs="*", default=[])
    args = AsyncEngineArgs.add_cli_args(parser).parse_args(["--model", str(tmp_path), "--max-model-len", "8192"])
    assert args.lora_modules == [] and args.served_model_name is None and AtomicCounter(0).inc(1) == 1
    mount_metrics(app := FastAPI())
    init_logger(__name__).info("%s", args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    tokenizer = get_tokenizer(engine_args.tokenizer, tokenizer_mode=engine_args.tokenizer_mode)
    engine_args.max_logprobs = len(tokenizer.vocab)
    engine = AsyncLLMEngine.from_engine_args(engine_args)
    assert asyncio.run(engine.get_model_config()).max_model_len == 1024

    prompt = TokensPrompt(prompt_token_ids=tokenizer("Hello", return_tensors="pt").input_ids.tolist()[0])
    params = SamplingParams(n=1, best_of=None, stop=[], top_k=-1, skip_special_tokens=False, logprobs=200)
    outputs = engine.generate(prompt=prompt, lora_request=None, sampling_params=params, request_id=random_uuid())
    last = asyncio.run(gather(outputs))[-1].outputs[0]
    last.finish_reason = "tool_calls"
    assert last.text == " one two three" and len(last.logprobs[0]) == 200
    cards = ModelList(data=[ModelCard(id="m", root="m", permission=[ModelPermission()])])
    assert cards.model_dump()["data"][0]["object"] == "model"
    metrics = asyncio.run(app.routes[-1].endpoint(None)).body
    assert b"vllm:num_requests_running{" in metrics and b"vllm:prompt_tokens" not in metrics
    engine.shutdown()
