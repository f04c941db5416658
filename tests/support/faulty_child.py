"""A stand-in for the self-test's child that needs no torch. FAULTS says how each candidate, or `fallback`, behaves."""

import ctypes
import json
import os
import subprocess
import sys

from tonnage.selftest.watch import Watch, WatchedChoice, WrongResultError

GEMM, SECOND_GEMM, ATTENTION = ("gemm", "fast"), ("gemm", "second"), ("attention", "fast")


def run_cases(send, cases, banned, gpu):
    faults = json.loads(os.environ["FAULTS"])
    for _ in cases:
        watch = Watch(send, lambda: None)
        choice = WatchedChoice(frozenset({GEMM, SECOND_GEMM, ATTENTION}) - banned, watch)
        with watch.testing("set-up"):
            used = [next(("-".join(name) for name in (GEMM, SECOND_GEMM) if choice.uses(*name)), "fallback")]
            used += ["attention-fast"] if choice.uses(*ATTENTION) else []
        misbehave(faults.get("harness"))
        with watch.testing("the layer"):
            for name in used:
                misbehave(faults.get(name))
        send(granted=list(watch.granted))


def misbehave(fault):
    if fault == "wrong":
        raise WrongResultError("was wrong")
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        ctypes.PyDLL(None).pause()  # with the GIL held
    if fault == "full":
        raise RuntimeError("CUDA error: out of memory")
    if fault == "bug":
        raise KeyError("x")


def hang_beside_a_compiler(send):
    compiler = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    send(pids=[os.getpid(), compiler.pid])
    misbehave("hang")
