"""Sampling takes a fixed share of a core, however many threads a job has."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from hangwatch.agent import other_threads, places
from hangwatch.agent.core_share import CoreShare
from hangwatch.probes import families, procfs

CODE = places.CodeMap([], [])


def test_dear_runs_are_spaced_out_but_a_single_one_is_not():
    share, pauses = CoreShare(0.01), []
    for cost_s in (0.001, 0.001, 5.0, 0.001, 0.02, 0.02):
        share.spend(cost_s)
        pauses.append(share.pause_s)
    assert pauses == pytest.approx([0, 0.1, 0.1, 0.1, 0.1, 2])


def save_checkpoint():
    return sys._getframe()


def test_threads_are_read_in_turns_and_new_ones_first(monkeypatch):
    clock = count()
    monkeypatch.setattr(other_threads, "thread_time", lambda: next(clock))
    monkeypatch.setattr(other_threads, "SLICE_S", 10)  # ten threads
    others, frames = other_threads.OtherThreads(), dict.fromkeys(range(100), sys._getframe())
    others.look(frames, CODE)
    assert len(others.in_user_code) == 10
    frames[100] = save_checkpoint()
    others.look(frames, CODE)
    assert others.transferring == {100}
    frames[3] = frames.pop(100)
    for _ in range(20):
        others.look(frames, CODE)
    assert (others.transferring, others.in_user_code) == ({3}, set(range(100)))


def test_the_main_threads_children_are_fresh_while_the_others_are_not_due(monkeypatch):
    monkeypatch.setattr(families, "_FEW_THREADS", 0)
    monkeypatch.setattr(families, "_CORE_SHARE", 1e-12)
    monkeypatch.setattr(families, "_listings", {})
    pid = threading.main_thread().native_id

    def child():
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    with ThreadPoolExecutor(1) as pool, pool.submit(child).result() as early:
        for _ in range(2):
            assert early.pid in families.children(pid)
        monkeypatch.setattr(procfs, "children", None)
        with child() as late:
            assert {early.pid, late.pid} <= set(families.children(pid))
    assert early.pid not in families.children(pid)
