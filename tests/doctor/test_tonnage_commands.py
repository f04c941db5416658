import json
import shlex

import pytest

from tests.support.logs import WEIGHTS, header, read, too_few_gib
from tests.support.planning import save_config
from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.planner.hardware.gpus import find_gpu

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
ERROR = too_few_gib(131072, "16.00", "6.00")
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def ours(log, **given):
    return [fix for fix in read(log, **given).findings[0].fixes if fix.engine == "tonnage"]


def served(log, **given):
    """The flags that `serve` reads from the command."""
    words = shlex.split(" ".join(ours(log, **given)[-1].command))
    flags = read_command_line(FlagParser("serve", ""), words[2:]).flags
    return {name: value for name, value in vars(flags).items() if value is not None and name != "model_name"}


STARTS = [
    f"$ vllm serve org/m --revision v2 --gpu-memory-utilization 0.9 --rope-scaling '{json.dumps(YARN)}' \\\n"
    "  --chat-template=/t/chat.jinja --enable-lora --lora-modules a=/l/a 'b=/l/my b' --api-key sesame > log 2>&1",
    f"docker run --gpus all vllm/vllm-openai:v0.9.0 --model org/m --revision v2"
    f"\n --rope-scaling {json.dumps(json.dumps(YARN))}"
    '\n --chat-template /t/chat.jinja\n --enable-lora\n --lora-modules a=/l/a "b=/l/my b"',
    f"non-default args: {{'model_tag': 'org/m', 'revision': 'v2', 'rope_scaling': {YARN}, 'enable_lora': True, "
    "'chat_template': '/t/chat.jinja', 'lora_modules': [LoRAModulePath(name='a', path='/l/a', base_model_name=None), "
    "LoRAModulePath(name='b', path='/l/my b', base_model_name=None)]}",
    "args: Namespace(lora_modules=[LoRAModulePath(name='a', path='/l/a'), LoRAModulePath(name='b', path='/l/my b')], "
    "chat_template='/t/chat.jinja', middleware=[], tool_parser_plugin='', model='org/m', tokenizer=None, dtype='auto', "
    f"revision='v2', data_parallel_size=1, rope_scaling={YARN}, hf_overrides=None, enable_lora=True)",
]


@pytest.mark.parametrize("start", STARTS, ids=["command", "docker", "args", "namespace"])
def test_the_command_keeps_the_revision_the_scaling_the_template_and_the_adapters(start):
    log = f"{start}\n" + header("0.9.0", "org/m", 131072, tokenizer="'org/m'", served_model_name="org/m") + ERROR
    assert served(log) == {
        "model": "org/m",
        "revision": "v2",
        "rope_scaling": json.dumps(YARN),
        "chat_template": "/t/chat.jinja",
        "enable_lora": True,
        "lora_modules": ["a=/l/a", "b=/l/my b"],
    }
    assert "leaves out" not in ours(log)[0].effect


def test_the_header_and_a_cached_path_give_the_revision():
    assert served(header("0.6.3", revision="v3", rope_theta=5e6) + ERROR).keys() == {"model", "revision", "rope_theta"}
    cached = served(header("0.6.3", f"/hub/models--org--m/snapshots/{COMMIT}") + ERROR)
    assert cached == {"model": "org/m", "revision": COMMIT}


def test_the_plan_is_of_the_scaled_model(tmp_path):
    dotted = " ".join(f"--hf-overrides.rope_scaling.{key} {value}" for key, value in YARN.items())
    given = {"model": save_config(tmp_path), "gpu": find_gpu("H100")}
    (fix,) = ours(f"vllm serve m {dotted}\n{ERROR}", **given)
    assert fix.effect == "Serves all 131,072 tokens on 1 x H100 80GB, at full speed."
    assert json.loads(served(f"vllm serve m {dotted}\n{ERROR}", **given)["hf_overrides"]) == {"rope_scaling": YARN}


def test_a_context_past_the_configs_is_not_shortened_in_silence(tmp_path):
    model = save_config(tmp_path)
    (unexplained,) = ours(ERROR, model=model)
    (allowed,) = ours(f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve m\n{ERROR}", model=model)
    assert unexplained.flags == allowed.flags == ["--max-model-len", "131072"] and "RoPE scaling" in unexplained.effect
    assert allowed.command[0] == "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"


def test_what_the_command_lacks_is_named():
    flags = "--chat-template '{% for m in messages %}' --enable-auto-tool-choice --tool-call-parser novel"
    log = f"vllm serve org/m {flags} --logits-processors a.b\n{ERROR}"
    effect = ours(log)[0].effect
    assert served(log) == {"model": "org/m"} and "Add your --chat-template" in effect
    assert all(flag in effect for flag in ("--tool-call-parser", "--logits-processors"))


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        ('  File "/env/swift/cli/deploy.py", line 5\n', "swift deploy --infer_backend vllm --model MODEL"),
        ("2024-10-15 01:00:00,000 xinference.core.worker 7 ERROR    Failed to load model\n", "xinference-local"),
        (
            'python3 server_vllm.py --model "org/m" --host 0.0.0.0\n',
            "python3 server_vllm.py --model org/m --host 0.0.0.0",
        ),
        (
            "swift deploy --api_key sesame --model $(id)\n",
            "swift deploy --api_key \"${VLLM_API_KEY:?}\" --model '$(id)'",
        ),
    ],
)
def test_a_program_built_on_vllm_is_kept(lines, command):
    first, last = ours(lines + WEIGHTS + ERROR)
    assert " ".join(first.command) == f"tonnage as-vllm {command}" and last.command[1] == "serve"


def test_a_models_name_is_no_sign_of_a_program():
    assert len(ours(header("0.6.3", "meetkai/functionary-small") + ERROR)) == 1
