"""The front end and the loop, with only messages between them."""

import pickle
import queue

import pytest

from tests.support.fake_core import EMBEDDER, FakeCore, fake_model
from tests.support.tiny_tokenizer import byte_level
from tonnage import LLMEngine, PoolingParams, SamplingParams, StructuredOutputsParams
from tonnage.core.errors import SpillError
from tonnage.core.sequences import SequenceInput
from tonnage.engine.frontend.request_tracker import RequestTracker
from tonnage.engine.inputs.processor import Submission
from tonnage.engine.inputs.text import TextProcessor
from tonnage.engine.loop.engine_loop import EngineLoop, LoopThread
from tonnage.engine.loop.grammar_queue import GrammarQueue
from tonnage.engine.loop.messages import Add


def copied(message):
    return pickle.loads(pickle.dumps(message))


def last_output(params, **model):
    engine = LLMEngine(fake_model(**model))
    engine.add_request("r", "one", params)
    while engine.has_unfinished_requests():
        outputs = engine.step()
    return outputs[0].outputs


def test_results_are_the_same_when_every_message_is_pickled(monkeypatch):
    def results():
        sampled = SamplingParams(n=2, seed=1, max_tokens=50, stop="ur ei", logprobs=2, logit_bias={5: 1})
        constrained = SamplingParams(n=2, seed=1, structured_outputs=StructuredOutputsParams(regex="[0-9]{9}"))
        return (
            last_output(sampled),
            last_output(constrained),
            last_output(PoolingParams(), pooler=EMBEDDER).data.tolist(),
        )

    expected, apply, step = results(), EngineLoop.apply, EngineLoop.step
    monkeypatch.setattr(EngineLoop, "apply", lambda loop, commands: copied(apply(loop, copied(commands))))
    monkeypatch.setattr(EngineLoop, "step", lambda loop: copied(step(loop)))
    assert results() == expected and expected[0][0].stop_reason == "ur ei"


class Wire:
    """A tracker and a loop, whose messages a test delivers when it likes."""

    def __init__(self, core=None):
        model = fake_model(core)
        core = model.load_core()
        self.processor, self.tracker = TextProcessor(model), RequestTracker(core.stats())
        self.loop = EngineLoop(core, GrammarQueue(model.tokenizer, self.tracker.grow_lease))

    def add(self, request_id, **fields):
        processed = self.processor.process(Submission("one", SamplingParams(**fields)))
        request = self.processor.admit(processed, request_id, 0.0)
        self.tracker.add(request)
        self.tracker.start_held()
        return request

    def deliver_commands(self):
        self.tracker.receive(self.loop.apply(self.tracker.take_commands()))


def test_a_closed_request_keeps_its_leases_until_the_loop_has_let_go():
    wire = Wire()
    request = wire.add("r", n=2)
    assert wire.tracker.stats().waiting == 2
    wire.deliver_commands()
    wire.tracker.close(request)
    wire.tracker.receive(wire.loop.step())
    assert wire.processor.admission.reserve.used_bytes and not request.ended
    wire.deliver_commands()
    assert request.ended and not wire.processor.admission.reserve.used_bytes


@pytest.mark.parametrize(("script", "reason"), [([5], "length"), ([SpillError("the disk is full")], "abort")])
def test_an_abort_that_crosses_the_last_output_ends_the_request_once(script, reason):
    wire = Wire(FakeCore(lambda _: script))
    request = wire.add("r", max_tokens=1)
    wire.deliver_commands()
    on_its_way = wire.loop.step()
    wire.tracker.abort(request)
    wire.tracker.receive(on_its_way)
    wire.deliver_commands()
    assert (wire.tracker.take_news(), request.choices[0].finish_reason, request.error) == ([request], reason, None)


def test_an_abort_by_id_ends_every_request_with_that_id_and_no_other():
    wire = Wire()
    requests = [wire.add(request_id) for request_id in "aba"]
    wire.tracker.abort_ids(["a", "unknown"])
    wire.deliver_commands()
    assert [request.ended for request in requests] == [True, False, True]


def test_the_loop_sends_no_step_until_the_last_one_has_been_recorded():
    core, messages = FakeCore(), queue.SimpleQueue()
    loop = LoopThread(lambda: core, byte_level(), messages.put)
    loop.send([Add(SequenceInput([5], 1000))])
    while not messages.get().step_times:
        pass
    with pytest.raises(queue.Empty):
        messages.get(timeout=0.05)
    loop.acknowledge_step()
    assert messages.get().step_times
    loop.stop()
    loop.thread.join()
    assert core.closed and core.steps <= 3
