"""The command `hangwatch analyze`, on dumps and logs that torch has written, and on other files."""

import contextlib
import json
import os
import pickle
import subprocess

import pytest
from commands import hangwatch
from dumps import DONE, dump
from jobs import BIN, blamed, forked, torchrun

from hangwatch.sources.dumps import reader


def test_real_dumps_in_both_formats(job):
    job.write(
        """\
        import os, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, c10d = dist.get_rank(), torch._C._distributed_c10d
        for step in range(5):
            dist.all_reduce(torch.ones(4))
        if rank == 0:
            dist.broadcast(torch.ones(4), 0, async_op=True)  # here
        else:
            dist.all_reduce(torch.ones(4), async_op=True)
        for name, dump in (("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)):
            os.makedirs(name, exist_ok=True)
            with open(f"{name}/trace_{rank}", "wb") as file:
                file.write(dump())
        print("dumped", flush=True)
        threading.Event().wait()
        """
    ).launch(forked(3))
    job.until(lambda: job.stdout.count("dumped") == 3)
    text = hangwatch(job, "analyze", "pickle").stdout
    assert "rank 0 called broadcast where ranks 1-2 called all_reduce (call #6)" in text
    assert f"rank 0 was at train.py:{job.line()} in <module>" in text
    assert hangwatch(job, "--out=out", "analyze", "json").returncode == 0
    assert [blamed(incident) for incident in job.incidents()] == [[(0, None)]]


def test_the_real_log_of_a_hang_and_torchruns_folder(job):
    job.write(
        """\
        import datetime, threading, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            threading.Event().wait()
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=1))  # here
        """
    ).launch(torchrun(2, "--tee=3", "--log-dir=ranks"))
    assert job.wait() != 0
    (job.folder / "job.log").write_text(job.stderr)
    text = " ".join(hangwatch(job, "analyze", "job.log").stdout.split())
    assert (
        f"rank 1 did not come; rank 0 timed out in monitored_barrier at train.py:{job.line()}"
        in text
    )
    assert '"Root Cause" names a victim. Rank 0' in text
    assert hangwatch(job, "--out=out", "analyze", "ranks").returncode == 0
    assert [blamed(incident) for incident in job.incidents()] == [[(1, None)]]


def test_a_long_log_shows_progress_on_a_terminal(job):
    (job.folder / "job.log").write_text("step 1\n" * 10**6)
    ours, theirs = os.openpty()
    command = [BIN / "hangwatch", "analyze", "--json", job.folder / "job.log"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env={"TERM": "xterm"}
    ) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
            while more := terminal.read(4096):
                shown += more
        assert b"Reading" in shown and run.stdout.read() == b"null\n"


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


WHOLE = pickle.dumps(dump([DONE]), 2)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (WHOLE[:-40], "is cut short"),
        (json.dumps(dump([DONE])).encode()[:-9], "is cut short"),
        (b"", "is cut short"),
        (b"PK\x03\x04 a checkpoint", "is no Flight Recorder dump"),
        (pickle.dumps({"weights": [1]}), "is no Flight Recorder dump"),
        (pickle.dumps(Code()), "a dump is data"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "is no Flight Recorder dump"),
        (None, "over 256 MiB"),
    ],
    ids=["pickle cut", "json cut", "empty", "zip", "foreign", "code", "memo", "large"],
)
def test_a_file_that_is_no_dump_gets_one_line(job, data, expected):
    (job.folder / "rank_1").write_bytes(data or b"")
    if data is None:
        os.truncate(job.folder / "rank_1", reader.MAX_DUMP_BYTES + 1)
    done = hangwatch(job, "analyze", ".")
    [line] = done.stderr.splitlines()
    assert done.returncode == 125 and expected in line and not (job.folder / "ran").exists()
    (job.folder / "rank_0").write_bytes(WHOLE)
    done = hangwatch(job, "analyze", ".")
    assert "left out" in done.stderr and done.stdout.startswith("No fault in the dumps of rank 0")
