"""The routes for pooling models, on a fake core whose states are a known function of the tokens."""

import base64
from dataclasses import replace

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake_core import CLASSIFIER, CROSS_ENCODER, EMBEDDER, HIDDEN, FakeCore, fake_engine, states_of
from tests.support.http_client import wait_until
from tests.support.tiny_tokenizer import BOS, byte_level, tokens_of
from tonnage.core.sizes import MIB
from tonnage.server.http.connection_room import _SPARE_BYTES

EMBED = "/v1/embeddings"
TEXTS = ["one two three", "Hello world", "the lazy dog"]
RERANK = {"query": "Hello world", "documents": TEXTS}


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def mean_of(*texts):
    return states_of([BOS, *(token for text in texts for token in tokens_of(text))]).mean(0)


def vectors(reply):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return np.array([item["embedding"] for item in reply["data"]])


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-6)


def holds_nothing(engine):
    """But the room that is kept for refusing connections."""
    admission, stats = engine._processor.admission, engine.stats()
    return admission.reserve.used == _SPARE_BYTES and not (admission.output.used or stats.running or stats.waiting)


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.request("/metrics").content.decode())
    samples = (sample for family in families for sample in family.samples)
    return next(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_every_form_of_input_is_embedded(serve):
    client = serve(fake_engine(pooler=EMBEDDER))
    ids = [[BOS, *tokens_of(text)] for text in TEXTS]
    expected = [unit(mean_of(text)) for text in TEXTS]
    for given, count in ((TEXTS, 3), (TEXTS[0], 1), (ids, 3), (ids[0], 1)):
        reply = client.json(EMBED, {"input": given})
        assert vectors(reply) == near(expected[:count])
        assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == sum(map(len, ids[:count]))
    assert (reply["object"], reply["model"], reply["data"][0]["object"]) == ("list", "fake", "embedding")
    chat = client.json(EMBED, {"messages": [{"role": "user", "content": "Hello"}]})
    assert vectors(chat) == near([unit(mean_of("<|start|>user\nHello</s>\n"))])


def test_dimensions_and_normalizing(serve):
    client, mean = serve(fake_engine(pooler=EMBEDDER)), mean_of("Hello")
    assert vectors(client.json(EMBED, {"input": "Hello", "dimensions": 5})) == near([unit(mean[:5])])
    for switch in ("normalize", "use_activation"):
        assert vectors(client.json(EMBED, {"input": "Hello", switch: False})) == near([mean])
    half = {"input": "Hello", "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    encoded = client.json(EMBED, half)["data"][0]["embedding"]
    assert np.frombuffer(base64.b64decode(encoded), ">f2") == pytest.approx(unit(mean), abs=1e-3)


def test_the_openai_client_embeds(serve):
    port = serve(fake_engine(pooler=EMBEDDER)).port
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="fake", input=TEXTS)  # it asks for base64
    assert np.array([item.embedding for item in reply.data]) == near([unit(mean_of(text)) for text in TEXTS])


def test_a_long_text_is_refused_unless_it_may_be_cut(serve):
    core = FakeCore()
    client, long = serve(fake_engine(core, pooler=EMBEDDER, max_model_len=8)), "one two" + " ten" * 3000 + " six"
    error = client.request(EMBED, {"input": ["one", long]}).json()
    assert error["code"] == 400 and all(word in error["message"] for word in ("truncate_prompt_tokens", "index 1"))
    assert not core.added
    for wishes, kept in (
        ({"truncate_prompt_tokens": -1}, "one two" + " ten" * 5),
        ({"truncate_prompt_tokens": 3}, "one two"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, " ten six"),
    ):
        assert vectors(client.json(EMBED, {"input": long, **wishes})) == near([unit(mean_of(kept))])


def test_pooling_gives_the_models_result_or_one_for_each_token(serve):
    client = serve(fake_engine(pooler=EMBEDDER))
    assert np.array(client.json("/pooling", {"input": "Hello"})["data"][0]["data"]) == near(unit(mean_of("Hello")))
    for item, text in zip(client.json("/pooling", {"input": TEXTS, "task": "token_embed"})["data"], TEXTS, strict=True):
        assert np.array(item["data"][1:]) == near(unit(states_of(tokens_of(text))))


def test_classify(serve):
    client = serve(fake_engine(pooler=CLASSIFIER))
    for item, text in zip(client.json("/classify", {"input": TEXTS})["data"], TEXTS, strict=True):
        odds = np.exp(mean_of(text)[:3])
        assert np.array(item["probs"]) == near(odds / odds.sum())
        assert (item["label"], item["num_classes"]) == (CLASSIFIER.labels[odds.argmax()], 3)
    logits = client.json("/classify", {"input": "Hello", "use_activation": False})["data"][0]["probs"]
    assert np.array(logits) == near(mean_of("Hello")[:3])


@pytest.mark.parametrize(
    ("pooler", "score"),
    [
        (CROSS_ENCODER, lambda a, b: 1 / (1 + np.exp(-states_of(byte_level().backend.encode(a, b).ids).mean(0)[0]))),
        (replace(EMBEDDER, activates=False), lambda a, b: unit(mean_of(a)) @ unit(mean_of(b))),
    ],
)
def test_score_and_rerank(serve, pooler, score):
    client, expected = serve(fake_engine(pooler=pooler)), [score("Hello world", text) for text in TEXTS]
    for path, first, second in (("/score", "text_1", "text_2"), ("/v1/score", "queries", "documents")):
        data = client.json(path, {first: "Hello world", second: TEXTS})["data"]
        assert np.array([item["score"] for item in data]) == near(expected)
    data = client.json("/score", {"data_1": TEXTS[::-1], "data_2": TEXTS})["data"]
    assert np.array([item["score"] for item in data]) == near([*map(score, TEXTS[::-1], TEXTS)])
    for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/invocations"):
        assert client.json(path, {**RERANK, "top_n": 2})["results"] == [
            {"index": i, "document": {"text": TEXTS[i]}, "relevance_score": pytest.approx(expected[i], abs=1e-6)}
            for i in np.argsort(expected)[:0:-1]
        ]


def test_documents_may_be_objects_and_may_be_left_out_of_the_reply(serve):
    client = serve(fake_engine(pooler=CROSS_ENCODER))
    plain = client.json("/rerank", RERANK)["results"]
    objects = [{"text": TEXTS[0], "id": 7}, {"content": [{"type": "text", "text": TEXTS[1]}]}, TEXTS[2]]
    assert client.json("/rerank", {**RERANK, "documents": objects, "padding": "do_not_pad"})["results"] == plain
    bare = client.json("/rerank", {**RERANK, "return_documents": False})["results"]
    assert bare == [{"index": each["index"], "relevance_score": each["relevance_score"]} for each in plain]


@pytest.mark.parametrize("pooler", [CROSS_ENCODER, EMBEDDER])
def test_each_side_of_a_score_has_its_own_limit(serve, pooler):
    client = serve(fake_engine(pooler=pooler))
    limits = {"max_tokens_per_query": 1, "max_tokens_per_doc": 2, "truncation_side": "left"}
    cut = client.json("/score", {"queries": "Hello world", "documents": ["one two" + " three" * 9000, "one"], **limits})
    short = {"queries": "Hello", "documents": ["one two", "one"]}
    whole = client.json("/score", short)
    assert cut["data"] == whole["data"] and cut["usage"] == whole["usage"]
    bare = client.json("/score", {**short, "add_special_tokens": False})
    assert bare["usage"]["prompt_tokens"] == (5 if pooler.labels else 4)


def test_a_request_names_its_prompt(serve):
    core, pooler = FakeCore(), replace(EMBEDDER, prompt="one ", named_prompts=(("query", "two "),))
    client = serve(fake_engine(core, pooler=pooler))
    client.json("/v1/embeddings", {"input": "three", "prompt_name": "query"})
    assert list(core.added[0].prompt) == [BOS, *tokens_of("two three")]


def test_the_instruction_is_the_system_message_of_a_models_own_template(serve):
    core, pooler = FakeCore(), replace(CROSS_ENCODER, prompt="usual", pair_format="template")
    client = serve(fake_engine(core, pooler=pooler))
    client.json("/score", {"text_1": "a", "text_2": "b", "instruction": "c"})
    turns = "<s><|start|>system\nc</s>\n<|start|>query\na</s>\n<|start|>document\nb</s>\n"
    assert list(core.added[0].prompt) == tokens_of(turns)


def test_a_template_from_the_user_lays_out_a_pair(serve):
    core, template = FakeCore(), "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ instruction }}"
    client = serve(fake_engine(core, pooler=CROSS_ENCODER, chat_template=template))
    client.json("/score", {"text_1": "a", "text_2": "b"})
    assert list(core.added[0].prompt) == [BOS, *tokens_of("query=a;document=b;")]
    client.json("/score", {"text_1": "a", "text_2": "one two", "max_tokens_per_doc": 1, "instruction": "c"})
    assert list(core.added[1].prompt) == [BOS, *tokens_of("query=a;document=one;c")]


@pytest.mark.parametrize(
    ("pooler", "path", "body"),
    [
        (EMBEDDER, EMBED, {"input": TEXTS}),
        (EMBEDDER, "/pooling", {"input": TEXTS, "task": "token_embed"}),
        (CLASSIFIER, "/classify", {"input": TEXTS}),
        (CROSS_ENCODER, "/score", {"text_1": "one", "text_2": TEXTS}),
    ],
)
def test_invocations_answer_as_the_route_does(serve, pooler, path, body):
    client = serve(fake_engine(pooler=pooler))
    assert client.json("/invocations", body)["data"] == client.json(path, body)["data"]


@pytest.mark.parametrize(
    ("pooler", "refusals"),
    [
        (None, {"/pooling": "--runner pooling", "/classify": "classification", "/invocations": "embedding"}),
        (
            EMBEDDER,
            {"/v1/chat/completions": "generates", "/v1/completions": "generates", "/classify": "classification"},
        ),
        (CLASSIFIER, {EMBED: "needs an embedding model", "/score": "cross-encoder", "/v1/rerank": "cross-encoder"}),
    ],
)
def test_a_route_names_the_kind_of_model_that_it_needs(serve, pooler, refusals):
    client = serve(fake_engine(pooler=pooler))
    for path, kind in refusals.items():
        error = client.request(path, {"input": "Hello"}).json()
        assert error["code"] == 400 and kind in error["message"]


def test_a_bad_request_names_its_field(serve):
    engine = fake_engine(pooler=replace(EMBEDDER, trained_dimensions=(4, 8)))
    client = serve(engine)
    for path, body, param in (
        (EMBED, {}, "input"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": [[1], []]}, "input"),
        (EMBED, {"input": [10**6]}, "input"),
        (EMBED, {"input": ["a", 1]}, "input"),
        *((EMBED, {"input": "a", "dimensions": count}, "dimensions") for count in (0, 5, HIDDEN + 1)),
        *((EMBED, {"input": "a", "truncate_prompt_tokens": n}, "truncate_prompt_tokens") for n in (-2, 0, 1, 2000)),
        (EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        (EMBED, {"input": "a", "cache_salt": ""}, "cache_salt"),
        ("/pooling", {"input": "a", "task": "classify"}, "model"),
        ("/invocations", {"prompt": "a"}, "model"),
        ("/score", {"text_1": "a"}, "documents"),
        ("/score", {"text_1": TEXTS[:2], "text_2": TEXTS}, "queries"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {**RERANK, "max_tokens_per_doc": -1}, "max_tokens_per_doc"),
        ("/rerank", {**RERANK, "top_n": -1}, "top_n"),
        ("/rerank", {**RERANK, "prompt_name": "query"}, "prompt_name"),
        ("/rerank", {**RERANK, "instruction": "Find pets"}, "instruction"),
        ("/rerank", {**RERANK, "rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents"),
        ("/rerank", {"query": "a", "documents": [{"content": [{"type": "image_url", "image_url": {}}]}]}, "documents"),
        (EMBED, {"input": "a", "padding": "max_length"}, "padding"),
        (EMBED, {"input": "a", "mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs"),
    ):
        error = client.request(path, body).json()
        assert (error.get("code"), error.get("param")) == (400, param), body
    wait_until(lambda: holds_nothing(engine))


@pytest.mark.slow
def test_thousands_of_inputs_run_a_few_at_a_time_and_are_counted(serve):
    core = FakeCore()
    engine = fake_engine(core, pooler=EMBEDDER, max_num_queued_reqs=64, reserve_bytes=16 * MIB)
    client, ids = serve(engine), [[3 + index % 200, 3 + index // 200] for index in range(3000)]
    assert vectors(client.json(EMBED, {"input": ids})) == near([unit(states_of(each).mean(0)) for each in ids])
    assert max(engine.step_sizes()) == 64
    wait_until(lambda: holds_nothing(engine))
    assert metric(client, "vllm:request_success_total", finished_reason="stop") == 3000
    assert metric(client, "vllm:prompt_tokens_total") == 6000
    assert metric(client, "vllm:e2e_request_latency_seconds_count") == 1


def test_results_wait_for_room_or_are_refused_if_there_never_will_be(serve):
    core = FakeCore()
    client = serve(fake_engine(core, pooler=EMBEDDER, reserve_bytes=16 * MIB))
    error = client.request("/pooling", {"input": ["x" * 1000] * 140, "task": "token_embed"}).json()
    assert error["code"] == 400 and "input is too large" in error["message"] and not core.added
    core.gate.clear()
    body = {"input": ["x" * 1000] * 80, "task": "token_embed"}  # 5 of the 8 MiB for output
    first = client.send("/pooling", body)
    wait_until(lambda: core.added)
    second = client.send("/pooling", body)
    wait_until(lambda: client.json("/memory")["sequences"]["waiting"])
    assert len(core.added) == 2
    first.close()
    wait_until(lambda: len(core.aborted) == 2 and len(core.added) == 4)
    second.close()
    wait_until(client.is_idle)


def test_a_small_request_passes_a_large_one_whose_client_then_leaves(serve):
    core = FakeCore(step_seconds=0.02)
    engine = fake_engine(core, pooler=EMBEDDER)
    client = serve(engine)
    large = client.send(EMBED, {"input": ["x" * 500] * 1000})
    wait_until(lambda: core.added)
    assert vectors(client.json(EMBED, {"input": "Hello"})) == near([unit(mean_of("Hello"))])
    large.close()
    wait_until(lambda: holds_nothing(engine))
    assert not core.has_work() and len(core.added) < 900
    endings = [metric(client, "vllm:request_success_total", finished_reason=why) for why in ("stop", "abort")]
    assert sum(endings) == 1001 and endings[1] > 100
