"""From a child that fails, crashes or hangs, to the kernels that a rank uses."""

import functools
import json
import logging
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue

import pytest

from tests.support import faulty_child
from tests.support.faulty_child import ATTENTION, GEMM, SECOND_GEMM
from tests.support.processes import is_alive
from tests.support.self_testing import GPU, tiny
from tonnage.cli.selftest.samples import LLAMA, LLAMA_INT4
from tonnage.core.errors import InputError, TonnageError
from tonnage.parallel.agreement import agree_as_engine, agree_as_rank
from tonnage.parallel.worker import WorkerSetup
from tonnage.selftest import cache, child, startup, verdict
from tonnage.selftest.startup import Outcome


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a rank with these faults. Only a crash or a hang takes a real child."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TONNAGE_SELFTEST", "1")
    attempt = functools.partial(verdict.attempt_apart, function=f"{faulty_child.__name__}:run_cases")
    monkeypatch.setattr(startup, "attempt_apart", attempt)

    def run(task, receive, total_seconds, silent_seconds):
        if {"crash", "hang"} & set(start.faults.values()):
            cases, *rest = task.arguments  # without the cases, the child imports little
            light = task._replace(arguments=([None] * len(cases), *rest))
            return child.run_apart(light, receive, total_seconds, silent_seconds)
        try:
            return faulty_child.run_cases(lambda **report: receive(report), *task.arguments)
        except Exception as error:
            return child.Ending("raised", str(error), type(error).__name__)

    def start(faults, sample=LLAMA):
        start.faults = faults
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        _, spec, plan, _ = tiny(sample).prepare(GPU)
        return startup.check_rank(spec, plan, 0, 0)

    monkeypatch.setattr(verdict, "run_apart", run)
    return start


def test_only_candidates_that_ran_are_used_and_the_verdict_is_kept(start):
    assert start({}) == Outcome("new", [ATTENTION, GEMM], [], [])
    assert start({"fallback": "wrong", "gemm-fast": "wrong"}) == Outcome("cached", [ATTENTION, GEMM], [], [])


@pytest.mark.parametrize(("fault", "words"), [("wrong", "was wrong"), ("bug", "KeyError"), ("crash", "Segmentation")])
def test_a_candidate_that_fails_gives_way_to_the_next_and_no_other_does(start, fault, words):
    outcome = start({"gemm-fast": fault})
    assert (outcome.passed, outcome.rejected) == ([ATTENTION, SECOND_GEMM], [GEMM])
    assert words in outcome.warnings[0] and "The fast kernel for gemm is replaced" in outcome.warnings[0]
    assert start({}) == outcome._replace(source="cached")


def test_two_wrong_candidates_are_both_replaced(start):
    assert start({"gemm-fast": "wrong", "attention-fast": "wrong"}).passed == [SECOND_GEMM]


@pytest.mark.slow
def test_a_candidate_that_hangs_is_replaced(start, monkeypatch):
    follow = child._follow

    def impatient_once_started(reports, receive, deadline, silent_seconds):
        """However slowly a child starts, only one that has hung falls silent after its first report."""
        child.select.select([reports], [], [])
        return follow(reports, receive, deadline, 1 if "hang" in start.faults.values() else silent_seconds)

    def cured(cases, banned, **options):
        if ATTENTION in banned:
            start.faults = {}
        return attempt(cases, banned, **options)

    attempt = startup.attempt_apart
    monkeypatch.setattr(child, "_follow", impatient_once_started)
    monkeypatch.setattr(startup, "attempt_apart", cured)
    outcome = start({"attention-fast": "hang"})
    assert (outcome.passed, outcome.rejected) == ([GEMM], [ATTENTION])
    assert "did not finish" in outcome.warnings[0]


def test_a_wrong_fallback_stops_the_start_and_is_tried_again(start):
    with pytest.raises(TonnageError, match=r"no fallback failed its self-test: in layer 0, the layer was wrong"):
        start(dict.fromkeys(("gemm-fast", "gemm-second", "fallback"), "wrong"))
    assert start({}).source == "new"


def test_a_full_gpu_is_not_held_against_a_candidate(start):
    assert GEMM in start({"gemm-fast": "full"}).rejected
    assert start({}) == Outcome("new", [ATTENTION, GEMM], [], [])


@pytest.mark.parametrize(
    "faults", [{"harness": "bug"}, dict.fromkeys(("gemm-fast", "gemm-second", "fallback"), "full")]
)
def test_a_self_test_that_cannot_finish_leaves_the_fallbacks_and_refuses_nothing(start, faults):
    outcome = start(faults)
    assert (outcome.source, outcome.choice.enabled) == ("unfinished", frozenset())
    assert "not checked on this GPU" in outcome.warnings[-1]
    assert start({}).source == "new"


def test_the_verdict_depends_on_shapes_driver_versions_source_and_kernels(start, monkeypatch):
    assert [start({}).source, start({}, LLAMA_INT4).source, start({}).source] == ["new", "new", "cached"]
    for name, value in (("driver_version", "600"), ("installed_versions", []), ("_source_files", [Path(__file__)])):
        monkeypatch.setattr(cache, name, lambda value=value: value)
        assert start({}).source == "new"
    monkeypatch.setenv("TONNAGE_KERNELS", "builtin")
    assert start({}).source == "new"


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "pas', b"[]", b"\xff", b'{"version": 2}', b"[" * 10**5])
def test_a_damaged_or_newer_verdict_counts_as_none(start, content):
    start({})
    (path,) = cache.cache_folder().iterdir()
    path.write_bytes(content)
    assert [start({}).source, start({}).source] == ["new", "cached"]


def test_a_cache_that_cannot_be_written_does_not_stop_the_start(start, tmp_path, caplog):
    (tmp_path / "tonnage").touch()
    assert start({}).passed == [ATTENTION, GEMM]
    assert "Cannot keep the self-test's verdict" in caplog.text


@pytest.mark.parametrize("name", ["TONNAGE_SELFTEST", "TONNAGE_SELFTEST_TIMEOUT", "TONNAGE_KERNELS"])
def test_a_bad_variable_is_refused_by_name(monkeypatch, name):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(InputError, match=f"{name}=-1: give"):
        startup.check_settings()


def test_a_candidate_that_fails_on_one_rank_is_used_on_none(caplog):
    def self_test(wrong, withheld):
        usable = [name for name in (GEMM, SECOND_GEMM) if name not in withheld]
        rejected = usable[:1] if usable[:1] == [wrong] else []
        return Outcome(
            "new", [ATTENTION, *usable[len(rejected) :][:1]], rejected, [f"{name} is bad" for name in rejected]
        )

    def rank(wrong, inbox, outbox):
        def ask(outcome):
            outbox.put(json.loads(json.dumps(outcome)))
            return inbox.get()

        choices.append(agree_as_rank(functools.partial(self_test, wrong), ask))

    choices, links = [], [(wrong, SimpleQueue(), SimpleQueue()) for wrong in (GEMM, SECOND_GEMM)]
    threads = [threading.Thread(target=rank, args=link, daemon=True) for link in links]
    for thread in threads:
        thread.start()
    with caplog.at_level(logging.INFO, "tonnage"):
        agree_as_engine(lambda: [link[2].get() for link in links], lambda names: [link[1].put(names) for link in links])
    for thread in threads:
        thread.join()
    assert [choice.enabled for choice in choices] == [{ATTENTION}] * 2
    assert caplog.text.count("is bad") == 2 and "Self-test passed: fast for attention, the fallback" in caplog.text


def test_a_worker_on_another_machine_is_sent_the_engines_settings(monkeypatch):
    monkeypatch.setenv("TONNAGE_KERNELS", "builtin")
    setup = pickle.loads(pickle.dumps(WorkerSetup(*tiny(LLAMA).prepare(GPU))))
    assert setup.variables == {"TONNAGE_KERNELS": "builtin", "TONNAGE_SELFTEST": "", "TONNAGE_SELFTEST_TIMEOUT": ""}


def test_no_process_outlives_a_parent_that_is_killed():
    program = (
        "from tonnage.selftest.child import Task, run_apart\n"
        f"task = Task('{faulty_child.__name__}:hang_beside_a_compiler')\n"
        "run_apart(task, lambda report: print(report['pids'], flush=True), 600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
    ) as parent:
        pids = json.loads(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_alive, pids))
