"""Sampling takes a fixed share of a core, however many threads a job has."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from hangwatch.agent import other_threads, places
from hangwatch.agent.core_share import CoreShare
from hangwatch.probes import families, procfs

CODE = places.CodeMap([], [])


def test_dear_runs_are_spaced_out_up_to_a_limit_but_a_single_one_is_not():
    share, pauses = CoreShare(0.01, longest_s=5), []
    for cost_s in (0.001, 0.001, 5.0, 0.001, 0.02, 0.02, 1.0, 1.0):
        share.spend(cost_s)
        pauses.append(share.pause_s)
    assert pauses == pytest.approx([0, 0.1, 0.1, 0.1, 0.1, 2, 2, 5])


def frame_in(function, instruction=0):
    code = SimpleNamespace(co_filename="/app/train.py", co_name=function)
    return SimpleNamespace(f_code=code, f_lineno=1, f_lasti=instruction, f_back=None)


@pytest.fixture
def look(monkeypatch):
    """Take samples that have time for ten threads each."""
    clock, others = count(), other_threads.OtherThreads()
    monkeypatch.setattr(other_threads, "thread_time", lambda: next(clock))
    monkeypatch.setattr(other_threads, "SLICE_S", 10)

    def take(frames, times=1):
        for _ in range(times):
            others.look(frames, CODE)
        return others

    return take


def test_threads_are_read_in_turns_and_new_ones_first(look):
    frames = dict.fromkeys(range(100), frame_in("idle"))
    assert len(look(frames).at_work) == 10
    frames[100] = frame_in("save_checkpoint")
    assert look(frames).transferring == {100}
    del frames[100]
    others = look(frames, 9)
    assert (others.transferring, others.at_work) == (set(), set(range(100)))


def test_an_old_thread_that_moves_is_read_at_once(look):
    frames = dict.fromkeys(range(100), frame_in("idle"))
    look(frames, 10)
    frames[70] = frame_in("save_checkpoint", 2)
    assert look(frames).transferring == {70}
    frames[70] = frame_in("idle")
    assert not look(frames).transferring


def test_a_move_to_the_same_instruction_number_is_found_in_its_turn(look):
    frames = dict.fromkeys(range(100), frame_in("idle"))
    look(frames, 10)
    frames[70] = frame_in("save_checkpoint")
    assert look(frames, 13).transferring == {70}


def test_threads_that_always_move_leave_time_for_each_other(look):
    for instruction in range(5):
        others = look(dict.fromkeys(range(50), frame_in("work", instruction)))
    assert others.at_work == set(range(50))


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
