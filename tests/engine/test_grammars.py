"""Structured output in the engine: what is allowed, what is refused, and what it holds."""

import asyncio
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pydantic
import pytest

from tests.support.fake_core import FakeCore, fake_engine, fake_model, says
from tests.support.tiny_tokenizer import EOS, byte_level, tokens_of
from tonnage import GuidedDecodingParams, InputError, LLMEngine, SamplingParams, StructuredOutputsParams
from tonnage.core.budget import Reserve
from tonnage.core.sizes import MIB
from tonnage.engine.inputs import grammars as checks
from tonnage.engine.loop import grammars
from tonnage.text.grammar.lark import grammar_source, tool_rules
from tonnage.text.parsers.tool_formats import TOOL_FORMATS


def constrained(max_tokens=200, **structure):
    return SamplingParams(max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**structure))


def run(engine, params):
    engine.add_request("one", "Hello", params)
    while engine.has_unfinished_requests():
        outputs = engine.step()
    return outputs[0].outputs[0]


@pytest.fixture(scope="module")
def engine():
    return LLMEngine(fake_model(max_model_len=4096))


class Pet(pydantic.BaseModel, extra="forbid"):
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"json": Pet}, r'\{"legs": ?[0-8]\}'),
        ({"regex": r"\d{3}-[é日]{2}"}, r"[0-9]{3}-[é日]{2}"),
        ({"choice": ['a"\\\n', "🙂", "🙂!"]}, 'a"\\\\\n|🙂!?'),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: "a" B~2\nB: "b" | "c"'}, "a[bc]{2}"),
    ],
)
def test_the_output_follows_the_grammar_and_ends_with_it(engine, structure, pattern):
    older = SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(**structure))
    for params in (constrained(**structure), older):
        output = run(engine, params)
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"
    assert engine.reserve.used_bytes == 0


def test_the_model_may_end_only_where_the_grammar_may():
    engine = LLMEngine(fake_model(FakeCore(says("12"))))
    assert run(engine, constrained(regex="[0-9]+")).text == "12"
    assert re.fullmatch("12[0-9]{3,}", run(engine, constrained(regex="[0-9]{5,}")).text)


def test_a_complete_output_ends_whatever_would_keep_it_going(engine):
    params = constrained(choice=["a"])
    params.ignore_eos, params.min_tokens = True, 5
    assert (run(engine, params).text, run(engine, constrained(1, choice=["a"])).finish_reason) == ("a", "stop")


def test_a_stop_inside_the_grammar_does_not_cut_the_output():
    params = constrained(json=Pet)
    params.stop, params.stop_token_ids = ["legs", "}"], tokens_of("4")
    output = run(LLMEngine(fake_model(FakeCore(says('{"legs":4}')))), params)
    assert (output.text, output.finish_reason, output.stop_reason) == ('{"legs":4}', "stop", None)


def test_a_whitespace_pattern_lets_json_take_several_lines():
    text = '{\n "legs": 4\n}'
    assert (
        run(LLMEngine(fake_model(FakeCore(says(text)))), constrained(json=Pet, whitespace_pattern=r"\s+")).text == text
    )


@pytest.mark.parametrize(
    ("structure", "reason"),
    [
        ({"regex": "(unclosed"}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": "[]"}, "not a JSON object"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"choice": ["a" * 2_100_000]}, "limit is 2,097,152"),
        ({"grammar": "start: A0\n" + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(9000))}, "too deeply nested"),
    ],
)
def test_a_bad_or_oversized_grammar_is_refused_with_the_reason_and_holds_nothing(engine, structure, reason):
    with pytest.raises(InputError, match=reason) as caught:
        run(engine, constrained(**structure))
    assert caught.value.param == "structured_outputs" and engine.reserve.used_bytes == 0


def test_what_compiles_depends_on_the_reserve(engine):
    params = constrained(1, json={"properties": {f"field_{i}": {"type": "null"} for i in range(600)}, "type": "object"})
    assert run(engine, params).text == "{"
    with pytest.raises(InputError, match="more than 4 MiB"):
        run(LLMEngine(fake_model(reserve_bytes=40 * MIB)), params)
    with pytest.raises(InputError, match="raise --memory-limit"):
        run(LLMEngine(fake_model(reserve_bytes=32 * MIB)), params)


@pytest.mark.slow
def test_a_lexer_that_fills_up_is_renewed_and_if_need_be_grows_out_of_the_reserve(engine):
    output = run(engine, constrained(4000, json={"type": "string", "minLength": 900, "maxLength": 900}))
    assert len(json.loads(output.text)) == 900
    engine.add_request("long", "Hello", constrained(4000, regex="a{3000}"))
    held = []
    while engine.has_unfinished_requests():
        held.append(engine.reserve.used_bytes)
        outputs = engine.step()
    assert outputs[0].outputs[0].text == "a" * 3000
    assert held[-1] > held[0] + MIB and engine.reserve.used_bytes == 0


@pytest.mark.slow
def test_a_grammar_that_outgrows_its_bound_fails_its_own_request_alone(engine, monkeypatch):
    monkeypatch.setattr(grammars, "_MAX_STATES", grammars._FIRST_STATES)
    engine.add_request("other", "Hello", SamplingParams(max_tokens=4000))
    with pytest.raises(InputError, match="could not be followed"):
        run(engine, constrained(4000, regex="a{3000}"))
    assert [output.request_id for output in engine.step()] == ["other"]
    engine.abort_request("other")
    assert engine.reserve.used_bytes == 0


def test_a_thousand_optional_properties_are_generated():
    text = '{"field_3":null,"field_998":null}'
    schema = {"type": "object", "properties": {f"field_{i}": {"type": "null"} for i in range(1000)}}
    assert run(LLMEngine(fake_model(FakeCore(says(text)))), constrained(json=schema)).text == text


@pytest.mark.slow
def test_right_recursion_leases_what_its_parser_keeps_and_fails_at_the_bound(monkeypatch):
    monkeypatch.setattr(grammars, "_TOKEN_SECONDS", 1.0)
    engine, held = LLMEngine(fake_model(FakeCore(says("a," * 2000)), max_model_len=4096, reserve_bytes=40 * MIB)), []
    engine.add_request("deep", "Hello", constrained(4000, grammar='root ::= item\nitem ::= "a" ("," item)? | "."'))
    with pytest.raises(InputError, match=r"its parser needs more than .* right recursion"):
        while engine.has_unfinished_requests():
            held.append(engine.reserve.used_bytes)
            engine.step()
    items = (len(held) // 2) ** 2  # a row of n items for each of the two lexemes at depth n
    assert len(held) > 1000 and 8 * items < max(held) < 0.6 * engine.reserve.capacity_bytes
    assert engine.reserve.used_bytes == 0


def test_a_grammar_that_takes_too_long_for_each_token_fails_its_own_request(engine, monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(grammars, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    with pytest.raises(InputError, match="ms a token, which would hold up other requests"):
        run(engine, constrained(regex="a{20}"))
    assert run(engine, constrained(regex="a{3}")).text == "aaa" and engine.reserve.used_bytes == 0


@pytest.mark.slow
def test_two_hundred_tools_compile_on_four_threads_that_the_reserve_cannot_hold_at_once():
    tokenizer, reserve, output = byte_level(), Reserve(64 * MIB), Reserve(64 * MIB)
    checker = checks.GrammarChecker(tokenizer, tokenizer.vocab_size, [EOS], reserve, output)
    compiler = grammars.GrammarCompiler(tokenizer)

    def compile_tools(seed):
        fields = (
            {f"field_{seed}_{tool}_{i}": {"type": "string", "description": "?" * 400} for i in range(5)}
            for tool in range(200)
        )
        schemas = {f"tool_{number}": {"properties": each} for number, each in enumerate(fields)}
        rules = tool_rules(TOOL_FORMATS["hermes"], schemas, True, False, json.dumps)
        return compiler.compile(checker.check(grammar_source(None, rules, "over", json.dumps)))

    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(compile_tools, range(4)))
    assert len({id(grammar.vocabulary) for grammar in compiled}) == 1 and reserve.used_bytes == 0
    call = '<tool_call>\n{"name": "tool_199", "arguments": {"field_3_199_4": ""}}\n</tool_call>'
    assert [grammar.matcher.consume_tokens(tokens_of(call)) for grammar in compiled] == [False, False, False, True]


def test_constrained_requests_wait_for_room_rather_than_exceed_it():
    engine = LLMEngine(fake_model(reserve_bytes=40 * MIB))
    for number in range(20):
        engine.add_request(str(number), "Hello", constrained(regex="a{5}"))
    outputs = engine.step()
    assert 1 < len(outputs) < 10
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert [output.outputs[0].text for output in outputs if output.finished] == ["aaaaa"] * 20


async def last_output(engine, request_id, params):
    return [output async for output in engine.generate("Hello", params, request_id)][-1].outputs[0]


@pytest.mark.slow
def test_the_loops_thread_asks_the_front_end_for_a_lexers_growth():
    output = asyncio.run(last_output(fake_engine(max_model_len=4096), "long", constrained(4000, regex="a{3000}")))
    assert output.text == "a" * 3000


def test_a_grammar_that_the_loop_cannot_compile_fails_its_own_request(engine, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(InputError, match="cannot be used"):
        new_matcher = grammars.new_matcher
        patched.setattr(grammars, "new_matcher", lambda vocabulary, _, *limits: new_matcher(vocabulary, "?", *limits))
        run(engine, constrained(regex="a{3}"))
    assert run(engine, constrained(regex="a{3}")).text == "aaa" and engine.reserve.used_bytes == 0


@pytest.mark.parametrize(("module", "name"), [(checks, "try_grammar"), (grammars, "new_matcher")])
def test_other_requests_are_served_while_a_grammar_compiles_and_it_can_be_aborted(monkeypatch, module, name):
    began, may_end, stage = threading.Event(), threading.Event(), getattr(module, name)
    monkeypatch.setattr(module, name, lambda *task: (began.set(), may_end.wait(30), stage(*task))[2])
    engine = fake_engine(FakeCore(step_seconds=0.001))

    async def scenario():
        slow = asyncio.create_task(last_output(engine, "slow", constrained(900, regex="a{900}")))
        await asyncio.to_thread(began.wait)
        assert (await last_output(engine, "plain", SamplingParams())).finish_reason == "length" and not slow.done()
        await engine.abort("slow")
        may_end.set()
        assert (await slow).finish_reason == "abort"

    asyncio.run(scenario())
