"""Requests that schemathesis makes from /openapi.json, well formed or not, never get a 5xx."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.fake_core import CLASSIFIER, CROSS_ENCODER, EMBEDDER, fake_engine
from tests.support.http_client import wait_until

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("TONNAGE_FUZZ_EXAMPLES", 12))  # for each route that takes a body, valid and not
TOOLS = [{"type": "function", "function": {"name": "f"}}]
GOOD_REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "tools": TOOLS, "max_tokens": 2}


def test_no_generated_request_gets_a_server_error(serve):
    engine = fake_engine(max_model_len=32, reasoning_parser="qwen3")
    client = serve(engine, tool_call_parser="hermes", enable_auto_tool_choice=True)
    fuzz(client, ("/v1/chat/completions", "/v1/completions", "/invocations", "/tokenize", "/detokenize"), GOOD_REQUEST)


def test_nor_does_one_of_an_agents(serve):
    engine = fake_engine(max_model_len=512, reasoning_parser="qwen3")
    client = serve(engine, tool_call_parser="hermes", enable_auto_tool_choice=True, store_responses=True)
    good = {"messages": GOOD_REQUEST["messages"], "input": "Hi", "max_tokens": 2, "max_output_tokens": 2}
    fuzz(client, ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"), good)


@pytest.mark.parametrize(
    ("pooler", "paths", "good"),
    [
        (EMBEDDER, ("/v1/embeddings", "/pooling", "/invocations"), {"input": ["Hi", "Ho"]}),
        (CLASSIFIER, ("/classify",), {"input": "Hi"}),
        (CROSS_ENCODER, ("/score", "/rerank"), {"query": "Hi", "queries": "Hi", "documents": ["Hi", "Ho"]}),
    ],
)
def test_nor_does_one_to_a_pooling_model(serve, pooler, paths, good):
    fuzz(serve(fake_engine(max_model_len=32, pooler=pooler)), paths, good)


def fuzz(client, paths, good):
    schema = schemathesis.openapi.from_dict(client.json("/openapi.json"))
    statuses = set()
    for path in paths:
        for mode in schemathesis.GenerationMode:

            @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
            @given(schema[path]["POST"].as_strategy(generation_mode=mode), st.randoms())
            def send(case, random):
                bodies = [case.body]
                if isinstance(case.body, dict):  # one bad field hides the others, so a few go into a good request
                    bodies.append(good | dict(random.sample([*case.body.items()], min(2, len(case.body)))))
                for case.body in bodies:
                    response = case.call(base_url=f"http://127.0.0.1:{client.port}")
                    assert response.status_code < 500 and b"InternalServerError" not in response.content
                    statuses.add(response.status_code)

            send()
    assert {200, 400} <= statuses
    wait_until(client.is_idle)
