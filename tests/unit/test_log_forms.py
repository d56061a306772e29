"""Logs as they are really saved: labels, damage, several runs, and folders."""

import gzip
import io
import itertools
import sys

import pytest
from logs import (
    CLOSED,
    START,
    TRAINING,
    cancelled,
    gloo,
    labelled,
    report,
    snapshot,
    torchrun,
    traceback,
    verdict,
    watchdog,
    write,
)

from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.logs import files, scanning
from hangwatch.sources.logs.scanning import Scanner

BAD = "ValueError: bad label"
SILENT = TRAINING + watchdog(0, 1, 3)
RAISED = TRAINING + traceback(BAD, 2) + gloo(0, 1, error=CLOSED)
LABELS = {
    "srun": " 0: ",
    "tee": "[default0]:",
    "tee with the role rank": "[rank0]:",
    "srun and tee": "1: [default0]:",
    "pdsh": "gpu-01.cluster: ",
    "mpirun 4": "[1,0]<stderr>:",
    "mpirun 5": "[prterun-n1-77@1,0]<stderr>: ",
    "kubectl": "[pod/job-0/main] 2026-03-01T10:30:00.123456789Z ",
    "container runtime": "2026-03-01T10:30:00.1+00:00 stderr F ",
    "ray": "\x1b[36m(Worker pid=77, ip=10.0.0.1)\x1b[0m ",
}
FORMS = {
    **{name: lambda t, label=label: labelled(label, t).encode() for name, label in LABELS.items()},
    "crlf and bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "colours": lambda text: labelled("\x1b[1;31m", text.replace("\n", "\x1b[0m\n")).encode(),
    "not utf-8": lambda text: text.replace("\n", " \xff\xe9\n").encode("latin-1"),
    "zeros": lambda text: bytes(300) + text.encode(),
    "after a bar": lambda text: text.replace("\n[", "\n\r 5%|#  | 5/99\r 6%|#  | 6/99[").encode(),
    "after a long line": lambda text: text.replace("4\n[", "4" + "x" * 10**6 + "[").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip without its end": lambda text: gzip.compress(text.encode())[:-8],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_changes_nothing(tmp_path, form):
    assert verdict(write(tmp_path, FORMS[form](SILENT))) == ("lagging_rank", [2])
    log = write(tmp_path, FORMS[form](RAISED))
    assert verdict(log) == ("rank_exited", [2]) and "at train.py:20" in report(log)


def test_stdin(monkeypatch):
    data = io.BufferedReader(io.BytesIO(gzip.compress(SILENT.encode())))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
    assert verdict(files.STDIN) == ("lagging_rank", [2])


def interleaved(*texts):
    rows = itertools.zip_longest(*(text.splitlines(True) for text in texts), fillvalue="")
    return "".join(itertools.chain(*rows))


def test_lines_that_run_together(tmp_path):
    assert verdict(write(tmp_path, SILENT.replace("\n", ""))) == ("lagging_rank", [2])
    tagged = interleaved(gloo(0, error=CLOSED), traceback(BAD, 1), TRAINING)
    assert "rank 1 raised ValueError at train.py:20" in report(write(tmp_path, tagged))
    same = interleaved(traceback(BAD), traceback(BAD)) + torchrun({0: 1, 1: 1})
    assert "all 2 ranks raised ValueError at train.py:20" in report(write(tmp_path, same))
    # Whose line is whose cannot be told here.
    mixed = interleaved(traceback(BAD), traceback(CLOSED, line=30))
    assert "raised ValueError: bad label" in report(write(tmp_path, mixed))


def test_a_label_gives_the_rank_only_where_the_log_shows_how(tmp_path):
    assert verdict(write(tmp_path, labelled("3: ", traceback(BAD)))) == ("rank_exited", [3])
    assert verdict(write(tmp_path, labelled("3: ", START + traceback(BAD)))) == ("rank_exited", [])
    local = labelled("[default1]:", traceback(BAD))
    assert verdict(write(tmp_path, local)) == ("rank_exited", [])
    assert verdict(write(tmp_path, local + torchrun({8: -6}, first=8))) == ("rank_exited", [9])


def test_mpirun_tags_each_piece_of_a_line(tmp_path):
    one, other = "[1,1]<stderr>:", "[1,0]<stderr>:"
    log = labelled(one, traceback(f"ValueError{one}: {one}bad{one}"))
    assert "rank 1 raised ValueError at train.py:20: bad" in report(write(tmp_path, log))
    assert verdict(write(tmp_path, labelled(one, traceback(f"RuntimeError{other}step 1")))) is None


def test_a_traceback_behind_a_loggers_prefix(tmp_path):
    log = write(tmp_path, labelled("ERROR 03-01 10:30:00 [core.py:7] ", traceback(BAD)))
    assert "raised ValueError at train.py:20" in report(log)


FIRST = traceback(BAD, 1) + gloo(0, error=CLOSED)
LATER = START.replace("10:00", "10:32")
RUNS = {
    "launched again": FIRST + torchrun({1: 1, 0: 1}, pids=100) + LATER,
    "requeued": FIRST + cancelled(" DUE TO JOB REQUEUE") + START,
    "preempted": TRAINING + cancelled(" DUE TO PREEMPTION"),
    "lost a node": "srun: error: Node failure on n7\n" + cancelled("") + "world_size=4\n",
    "restarted by torchrun": FIRST + torchrun({1: 1, 0: 1}, summary=False, pids=100),
    "failed in another way": FIRST + torchrun({1: 1}, pids=100),
    "failed on the same host": traceback(BAD, 2) + torchrun({2: 1}, pids=100),
    "restarted by Ray Train": FIRST + "Started training worker group of size 4: \n",
    "without a word": watchdog(0, 2, 3, seq=7) + torchrun({0: -6, 1: -15}, pids=100),
}


@pytest.mark.parametrize("name", RUNS)
def test_only_the_last_run_is_judged(tmp_path, name):
    log = write(tmp_path, RUNS[name] + SILENT + torchrun({0: -6, 2: -15}))
    assert verdict(log) == ("lagging_rank", [2]) and "several runs" in report(log)


def test_a_restart_that_goes_well_is_no_fault(tmp_path):
    log = write(tmp_path, RUNS["restarted by torchrun"] + TRAINING)
    assert "no fault in the log's last run" in report(log)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (TRAINING, TRAINING * 3, None),
        (TRAINING, "2026-03-01 10:31:02 Training finished\n", ("rank_exited", [1])),
        ("", TRAINING * 3, ("rank_exited", [1])),
    ],
    ids=["trains again", "last words", "stdout after stderr"],
)
def test_training_after_a_failure(tmp_path, before, after, expected):
    assert verdict(write(tmp_path, before + FIRST + torchrun({1: 1}) + after)) == expected


def test_the_logs_of_nodes_one_after_another_are_one_run(tmp_path):
    victims = START + TRAINING + watchdog(0, 1) + torchrun({0: -6})
    cause = START + traceback(BAD, 3) + torchrun({3: 1, 2: -15}, "n2", first=2)
    for one, other in ((victims, cause), (cause, victims)):
        pods = labelled("[pod/a/main] ", one) + labelled("[pod/b/main] ", other)
        assert verdict(write(tmp_path, pods)) == ("rank_exited", [3])
    assert "job.log, pod a, line 8: " in report(tmp_path / "job.log")
    assert verdict(write(tmp_path, cause + victims)) == ("rank_exited", [3])


def test_a_local_rank_before_the_watchdogs_last_words_is_no_rank(tmp_path):
    log = "".join(labelled(f"[rank{rank - 4}]:", watchdog(rank)) for rank in range(4, 8))
    assert "ranks 4-7 timed out" in report(write(tmp_path, log))


def test_output_that_another_node_flushes_late_begins_no_run(tmp_path):
    late = TRAINING + gloo(0, error=CLOSED) + torchrun({0: 1})
    log = write(tmp_path, traceback(BAD, 1) + torchrun({1: 1}, "n2", first=1) + late)
    assert verdict(log) == ("rank_exited", [1])
    failed, *summary = torchrun({1: 1}).splitlines(True)
    log = write(tmp_path, traceback(BAD, 1) + failed + TRAINING + "".join(summary))
    assert verdict(log) == ("rank_exited", [1])


def test_a_folder_of_torchruns(tmp_path):
    logs = {f"a_x/attempt_1/{n}/stderr.log": watchdog(n) for n in (0, 1)}
    logs |= {"b_y/attempt_1/0/stderr.log": watchdog(2), "b_y/attempt_1/1/stderr.log": ""}
    logs |= {"a_x/attempt_0/0/stderr.log": traceback(BAD, 0), "train.py": traceback(BAD, 1)}
    assert verdict(write(tmp_path, logs)) == ("lagging_rank", [3])
    with pytest.raises(HangwatchError, match="of different jobs"):
        snapshot(write(tmp_path, {"c_z/attempt_0/0/stderr.log": watchdog(0)}))


def test_a_file_for_each_rank(tmp_path):
    logs = {f"rank{rank}.log": watchdog(rank) for rank in (0, 1, 3)}
    assert verdict(write(tmp_path, logs)) == ("communication_stall", [])
    write(tmp_path, {"rank2.log.gz": gzip.compress(TRAINING.encode())})
    assert verdict(tmp_path) == ("lagging_rank", [2])
    assert "rank0.log, line 1: " in report(tmp_path)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ({"slurm-1.out": "", "slurm-2.out": ""}, "", "of different jobs"),
        ({"model.pt": bytes(range(256))}, "model.pt", "is no log; give a text file"),
        ({"snapshot-0001.json": "{}"}, "snapshot-0001.json", "run `hangwatch report "),
        ({"incident-0001.txt": "HANG", "job.json": "{}"}, "", "run `hangwatch report "),
        ({"job.log": ""}, "jbo.log", "cannot read .*No such file"),
    ],
)
def test_bad_input_is_refused(tmp_path, content, name, message):
    with pytest.raises(HangwatchError, match=message):
        snapshot(write(tmp_path, content) / name)


@pytest.mark.parametrize("block", [7, 1000, 2**18])
def test_lines_near_a_mark_are_found_with_their_numbers_whatever_the_blocks(block, monkeypatch):
    monkeypatch.setattr(scanning, "_BEFORE_BYTES", 40)
    lines = [f"{n}\r{n} MARK" if n % 300 == 0 else str(n) for n in range(1, 1001)]
    data = "\n".join(lines).encode()
    blocks = (data[at : at + block] for at in range(0, len(data), block))
    found = list(Scanner([b"MARK"], [], 2).lines(blocks))
    assert all(text.split()[0] == str(number) for number, text in found)
    assert {1, 2, 295, 300, 595, 600, 900, 1000} <= {number for number, _ in found}
    assert len(found) == len(set(found)) < 70


def test_a_flood_of_caught_errors_does_not_hide_the_end(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(scanning, "_FREE_LINES", 100)
    flood = traceback(BAD, outermost="load") * 5000
    assert verdict(write(tmp_path, flood + RAISED + flood)) == ("rank_exited", [2])
    assert "is full of errors" in capfd.readouterr().err
