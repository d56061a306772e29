"""A person at a debugger stops the job's clock."""

import os
import subprocess

import pytest
from fake_job import FAULT_AT, training

from hangwatch.agent import debuggers
from hangwatch.coordinator.core.debugging import DebuggerPause
from hangwatch.model import Step
from hangwatch.probes import breakpoints


def debugged(seconds, rank=1, **options):
    """Return a job whose rank has been at a debugger for this long, and has just left it."""
    job = training(on_hang="kill", **options)
    job.stick(rank, seconds)
    job.ranks[rank].fields["debugger"] = "pdb"
    job.run(seconds).ranks[rank].fields.clear()
    return job


@pytest.mark.parametrize("nodes", [1, 3])
def test_nothing_is_reported_while_a_person_is_at_a_debugger_or_afterwards(nodes):
    job = debugged(60, timeout=5, nodes=nodes).run(30)
    assert (job.incidents, job.killed_at) == ([], None) and job.ranks[0].step > 100
    [line] = job.warnings
    assert line.startswith("rank 1 has stopped in pdb at train.py:20") and "paused" in line


def test_afterwards_a_hang_gets_its_whole_timeout_and_is_then_reported():
    job = debugged(60, timeout=10)
    job.stick(1)
    job.run(30)
    assert job.reported_at == pytest.approx(FAULT_AT + 70, abs=1.5) and job.killed_at
    assert job.incidents[0].stalled_for_s < 12


def test_the_pause_does_not_lengthen_the_learned_timeout():
    job = debugged(100).run(10)
    job.stick(2)
    assert job.run(60).reported_at == pytest.approx(FAULT_AT + 140, abs=1.5)


def test_a_crash_that_is_examined_post_mortem_is_ended_only_after_that():
    job = training(on_hang="kill")
    job.crash(1, stays_alive=True)
    job.ranks[1].fields["debugger"] = "pdb"
    assert job.run(60).incidents == []
    job.ranks[1].fields.clear()
    assert job.run(30).killed_at == pytest.approx(FAULT_AT + 70, abs=1.5)


def test_a_debugger_that_quits_for_lack_of_input_is_called_a_forgotten_breakpoint():
    job = training()
    job.crash(1, text="BdbQuit")
    assert "forgotten breakpoint" in job.run(20).incidents[0].advice[0]


def test_a_debugger_that_only_the_stacks_show_restarts_the_timeout():
    job = training(timeout=5, on_hang="kill")
    job.stick(1)
    state_of = job.state_of

    def with_debugger(one, stacks):
        state = state_of(one, stacks)
        state.beat.debugger = "pdb" if stacks and one.rank == 1 else None
        return state

    job.state_of = with_debugger
    assert (job.run(60).incidents, len(job.warnings)) == ([], 1)


def test_a_debugger_on_a_lost_node_does_not_pause_the_job_for_ever():
    job = training(nodes=3, timeout=10)
    job.ranks[2].fields["debugger"] = "pdb"
    job.run(2).cut("n3")
    assert [incident.kind for incident in job.run(90).incidents] == ["node_lost"]


def test_a_step_that_spans_a_pause_is_not_timed():
    pause = debugged(60).core.job.worlds.pause
    steps = [Step(1, 0, 70.0), Step(2, 0, 0.2)]
    assert DebuggerPause().undisturbed(steps, 0.0) == steps
    pause.active = False
    assert pause.undisturbed(steps, FAULT_AT + 65) == steps[1:]


@pytest.mark.parametrize(
    ("file", "function", "answered_by"),
    [
        ("/usr/lib/python3.12/pdb.py", "interaction", debuggers.PROMPT),
        ("/venv/pudb/debugger.py", "interaction", debuggers.PROMPT),
        ("/venv/debugpy/_vendored/pydevd/pydevd.py", "do_wait_suspend", debuggers.CLIENT),
        ("/venv/debugpy/_vendored/pydevd/pydevd.py", "_wait_for_attach", debuggers.NOBODY),
        ("/usr/lib/python3.12/pdb.py", "main", None),  # A script runs freely under it.
        ("/app/agents.py", "interaction", None),
    ],
)
def test_a_stop_is_told_by_its_frames(file, function, answered_by):
    found = debuggers.find([("/app/train.py", 3, "main"), (file, 1, function)])
    assert (found and found[1]) == answered_by


def test_a_prompt_is_attended_on_a_terminal_or_over_a_connection():
    def attended(stdin, reading=()):
        with subprocess.Popen(["sleep", "99"], stdin=stdin) as process:
            found = debuggers.is_attended(debuggers.PROMPT, process.pid, reading)
            process.kill()
        return found

    ours, theirs = os.openpty()
    assert attended(theirs) and attended(subprocess.DEVNULL, [(7, "socket:[1]")])
    assert not (attended(subprocess.PIPE) or attended(subprocess.DEVNULL, [(0, "socket:[1]")]))
    os.close(ours)
    assert not attended(theirs)  # The terminal has been closed.
    os.close(theirs)


@pytest.mark.parametrize(("stopped_at", "shown"), [(3, 2), (4, 6), (8, 8)])
def test_the_place_is_the_breakpoint_and_not_the_statement_after_it(tmp_path, stopped_at, shown):
    source = "def a():\n breakpoint()\n go()\nfor _ in b:\n go()\n pdb.set_trace()\ndef c():\n go()"
    (file := tmp_path / "train.py").write_text(source)
    pdb = [("/lib/bdb.py", 1, "trace_dispatch"), ("/lib/pdb.py", 1, "interaction")]
    stack = breakpoints.moved_back([(str(file), stopped_at, "f"), *pdb])
    assert stack == [(str(file), shown, "f"), *pdb]
