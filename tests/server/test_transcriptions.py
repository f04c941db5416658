import base64
import contextlib
import difflib
import json
import random
import re
import shutil
import socket
from array import array

import numpy as np
import openai
import pytest

import tonnage
from tests.server.conftest import _serving
from tests.support.audio_files import FORM, encoded, form, needs_espeak, spoken, sweep
from tests.support.http_client import read_events, wait_until
from tests.support.tiny_whisper import save_whisper
from tonnage.cli.main import main
from tonnage.config.engine_args import EngineArgs
from tonnage.core.errors import InputError
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.routes.transcripts import text_transcript
from tonnage.speech.clips import Clip, Segment

pytestmark = pytest.mark.slow

PATH = "/v1/audio/transcriptions"
SHORT = encoded(sweep(0.9))


@contextlib.contextmanager
def speech_server(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TONNAGE_NUM_THREADS", "1")  # torch's threads would spin against the other tests'
        engine = AsyncLLMEngine.from_engine_args(EngineArgs(str(model), served_model_name=["whisper"]))
    with _serving(engine, api_key=["key"]) as client:
        sdk = openai.OpenAI(base_url=f"http://127.0.0.1:{client.port}/v1", api_key="key", max_retries=0)
        with sdk:
            yield type(client)(client.port, {"Authorization": "Bearer key"}), sdk.audio, engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with speech_server(folder) as server:
        yield server


@pytest.fixture
def client(server):
    """Every test leaves the reserve as it found it."""
    client, _, engine = server
    yield client
    wait_until(client.is_idle)
    wait_until(lambda: engine.reserve.used_bytes < 1.2 * 2**20 and not engine._processor.admission.output.used_bytes)


def test_every_format_has_the_same_text(server):
    _, audio, _ = server
    file = encoded(sweep(35))

    def ask(**fields):
        return audio.transcriptions.create(model="whisper", file=file, **fields)

    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == 35 and verbose.language in ("en", "de", "fr") and verbose.segments[-1].seek > 0
    assert verbose.text == "".join(segment.text for segment in verbose.segments).strip() != ""
    plain = ask()
    assert (plain.text, plain.usage.type, plain.usage.seconds) == (verbose.text, "duration", 35)
    assert ask(response_format="text") == verbose.text + "\n"
    assert ask(response_format="srt").count(" --> ") == len(verbose.segments)
    *deltas, done = ask(stream=True)
    assert "".join(event.delta for event in deltas).rstrip() == done.text == verbose.text
    assert done.usage.output_tokens == sum(len(segment.tokens) for segment in verbose.segments)
    assert audio.translations.create(model="whisper", file=SHORT, response_format="verbose_json").task == "translate"


def test_a_stream_has_vllms_shape_too(client):
    fields = {"stream": "true", "stream_include_usage": "true", "language": "de-AT", "seed": 3, "temperature": 0.5}
    with contextlib.closing(client.send(PATH, form(SHORT, fields), FORM)) as connection:
        *chunks, usage = read_events(connection.getresponse())
    whole = client.request(PATH, form(SHORT, fields | {"stream": ""}), FORM).json()
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks).rstrip() == whole["text"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop" and chunks[0]["object"] == "transcription.chunk"
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] > 0


def test_subtitles_have_their_times_and_hold_no_markup():
    clip = Clip(b"", 0, "en", segments=[Segment(0, 3599.9996, 3661.25, " a\n\n<b> --> c", array("i"), 0, 0, 0)])
    assert "".join(text_transcript(clip, "srt")) == "1\n01:00:00,000 --> 01:01:01,250\na <b> -> c\n\n"
    assert "".join(text_transcript(clip, "vtt")) == "WEBVTT\n\n01:00:00.000 --> 01:01:01.250\na &lt;b&gt; --&gt; c\n\n"


@pytest.mark.parametrize(
    ("file", "fields", "status", "param"),
    [
        (None, {"model": "whisper"}, 400, "file"),
        (b"", {}, 400, "file"),
        (b"not audio", {}, 400, "file"),
        (b"not audio", {"stream": "true"}, 400, "file"),
        (SHORT[:78], {}, 400, "file"),
        (SHORT, {"file": "a second one"}, 400, "file"),
        (SHORT, {"model": "other"}, 404, "model"),
        (SHORT, {"language": "xx"}, 400, "language"),
        (SHORT, {"prompt": "x" * 30}, 400, "prompt"),
        (SHORT, {"prompt": b"\xff"}, 400, "prompt"),
        (SHORT, {"prompt": "x" * 40_000}, 413, None),
        (SHORT, {"temperature": "nan"}, 400, "temperature"),
        (SHORT, {"temperature": -1}, 400, "temperature"),
        (SHORT, {"seed": 2**70}, 400, "seed"),
        (SHORT, {"response_format": "xml"}, 400, "response_format"),
        (SHORT, {"response_format": "srt", "stream": "true"}, 400, "stream"),
        (SHORT, {"timestamp_granularities[]": "word"}, 400, "timestamp_granularities"),
        (SHORT, {"top_p": 0.5}, 400, "top_p"),
        (SHORT, {"n": 2}, 400, "n"),
        (SHORT, {"to_language": "en", "language": "de"}, 400, "to_language"),
        (SHORT, {"chunking_strategy[type]": "server_vad"}, 400, "chunking_strategy"),
        (SHORT, dict.fromkeys(map(str, range(70)), ""), 400, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_field(client, file, fields, status, param):
    reply = client.request(PATH, form(file, fields), FORM)
    assert (reply.status, reply.json()["param"]) == (status, param)


def test_hotwords_go_before_the_prompt(client):
    forms = ({"hotwords": "Oslo", "prompt": "Hi"}, {"prompt": "Oslo Hi"}, {"prompt": "Hi"})
    first, same, other = (client.request(PATH, form(SHORT, fields), FORM).json()["text"] for fields in forms)
    assert first == same != other


@pytest.mark.parametrize(
    ("filename", "values"), [("generation_config.json", {"num_beams": 5}), ("preprocessor_config.json", {"n_fft": 512})]
)
def test_a_setting_that_is_not_implemented_stops_the_start(folder, tmp_path, filename, values):
    (shutil.copytree(folder, tmp_path / "m") / filename).write_text(json.dumps(values))
    with pytest.raises(InputError, match=f"{min(values)} is"):
        AsyncLLMEngine.from_engine_args(EngineArgs(str(tmp_path / "m")))


def test_no_damage_to_a_body_gives_a_5xx(client):
    draws, statuses = random.Random(0), set()
    good = form(encoded(np.zeros(40, np.int16)), {"language": "en", "temperature": 0.5, "prompt": "hi", "seed": 1})
    for _ in range(120):
        body, at = bytearray(good), draws.randrange(len(good))
        body[at : at + draws.choice([0, 1, 9, 999])] = draws.choice([b"", b"\r\n", b'";*=', b"\r\n--edge", b"\xff\0"])
        statuses.add(client.request(PATH, bytes(body), FORM).status)
    assert statuses == {200, 400}
    endings = ("", "=", "=other", "=" + "x" * 9000, "*=a''%ff", "*0=a; boundary*=b", '="é')
    for kind in ("", "application/json", *(f"multipart/form-data; boundary{ending}" for ending in endings)):
        assert client.request(PATH, good, {"Content-Type": kind}).status in (400, 415)


def test_uploads_are_limited_and_leased_as_they_arrive(server, client):
    reserve = server[2].reserve
    too_long = {**FORM, "Content-Length": str(reserve.capacity_bytes)}
    assert client.request(PATH, b"", too_long).status == 413
    with reserve.lease(reserve.capacity_bytes - reserve.used_bytes - 2**20):
        assert client.request(PATH, form(bytes(2**21)), FORM).status == 429
    before = reserve.used_bytes
    with contextlib.closing(client.send(PATH, form(bytes(2**21))[:-99], {**FORM, "Content-Length": str(2**22)})):
        wait_until(lambda: 2**20 < reserve.used_bytes - before < 3 * 2**20)


def test_a_client_that_leaves_stops_its_clip(server, client):
    engine, minute = server[2], encoded(sweep(60), container="mp3", codec="libmp3lame")
    connection = client.send(PATH, form(minute * 60), FORM)
    wait_until(lambda: client.json("/memory")["tiers"][0]["used_bytes"])
    steps = sum(engine.step_sizes().values())
    connection.sock.shutdown(socket.SHUT_RDWR)
    connection.close()
    wait_until(client.is_idle)
    assert sum(engine.step_sizes().values()) - steps < 1000  # the whole hour takes over 4,000
    assert re.search(r'finished_reason="abort".* [1-9]', client.request("/metrics").content.decode())


def test_the_other_routes_work_or_name_the_model_that_they_need(client):
    assert client.request("/health").status == 200 and client.json("/v1/models")["data"][0]["id"] == "whisper"
    assert client.request(PATH, form(SHORT), {**FORM, "Authorization": ""}).status == 401
    assert "multipart/form-data" in client.json("/openapi.json")["paths"][PATH]["post"]["requestBody"]["content"]
    for path, kind in (
        ("/v1/completions", "generates text"),
        ("/invocations", "text"),
        ("/v1/embeddings", "embedding"),
    ):
        reply = client.request(path, {"prompt": "Hello", "input": "Hello"} if "embed" in path else {"prompt": "Hello"})
        assert reply.status == 400 and re.search(f"needs .*{kind}", reply.json()["message"])


def test_llm_and_chat_name_the_model_that_they_need(folder, capsys):
    with pytest.raises(InputError, match="LLM needs a model that generates text"):
        tonnage.LLM(str(folder))
    assert main(["chat", str(folder)]) == 2 and "is a speech recognition model" in capsys.readouterr().err


@needs_espeak
def test_whisper_tiny_transcribes_a_sentence_and_a_long_clip():
    sentences = [
        "Please remember to close the window before you leave the house",
        "The children were playing football in the garden",
        "He wrote a long letter to his mother",
        "The computer is on the table next to the telephone",
        "They have lived in this city for many years",
        "Nobody knew the answer to the question",
        "It started to rain just after dinner",
        "The doctor said that I should sleep more",
        "There is a beautiful river behind the mountain",
        "Thank you very much for listening to this story",
    ]
    said = [spoken(sentence) for sentence in sentences]
    rate = said[0][1]
    long = np.concatenate([part for samples, _ in said for part in (samples, np.zeros(int(3.5 * rate), np.int16))])

    def words(text):
        return re.findall("[a-z]+", text.lower())

    with speech_server("openai/whisper-tiny") as (_, audio, _):
        file = encoded(*said[1], "webm", "libopus", "stereo", 48000)
        assert words(audio.transcriptions.create(model="whisper", file=file).text) == words(sentences[1])
        file = encoded(long, rate, "flac", "flac")
        heard = audio.transcriptions.create(model="whisper", file=file, response_format="verbose_json")
        hiss = np.random.default_rng(0).normal(0, 30, 31 * rate).astype(np.int16)
        file = encoded(np.concatenate([hiss, said[1][0]]), rate)
        late = audio.transcriptions.create(model="whisper", file=file, response_format="verbose_json")
        assert (late.language, words(late.text)) == ("en", words(sentences[1]))
    assert heard.language == "en" and heard.duration > 60 and len({each.seek for each in heard.segments}) >= 3
    expected = words(" ".join(sentences))
    assert difflib.SequenceMatcher(None, words(heard.text), expected).ratio() > 0.9  # it mishears this voice a little
    assert len(words(heard.text)) == pytest.approx(len(expected), abs=2)
    assert heard.segments[-1].end == pytest.approx(heard.duration - 3.5, abs=2)


def test_a_batch_gives_the_routes_transcripts(server, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TONNAGE_NUM_THREADS", "1")
    audio = {"file_url": f"data:audio/wav;base64,{base64.b64encode(SHORT).decode()}", "temperature": 0}
    bodies = [audio, {**audio, "response_format": "text"}, {"file_url": "data:,"}, {"file": "a.wav"}]
    (tmp_path / "in").write_text(
        "\n".join(json.dumps({"custom_id": n, "url": PATH, "body": b}) for n, b in enumerate(bodies))
    )
    assert main(["run-batch", "--model", str(folder), "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out"]) == 0
    plain, text, *bad = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()]
    assert plain["text"] == text.strip() == server[1].transcriptions.create(model="whisper", file=SHORT).text
    assert [body["error"]["param"] for body in bad] == ["file_url"] * 2
