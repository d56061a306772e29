"""Pieces of logs, in the shapes that torch and the launchers print."""

import json

from hangwatch.cli.unwatched import examine
from hangwatch.sources.logs import inputs

TORCH = "/env/lib/python3.11/site-packages/torch"
GLOO = "RuntimeError: [/src/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:78] "
TIMED_OUT = GLOO + "Timed out waiting 1800000ms for recv operation to complete"
CLOSED = GLOO + "Connection closed by peer [10.0.0.2]:4121"
START = (
    "W0301 10:00:00.1 7 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment "
    "variable for each process to be 1 in default\n"
)
TRAINING = "".join(f"step {step} loss 0.{step}\n" for step in range(5))


def labelled(label, text):
    return "".join(label + line for line in text.splitlines(keepends=True))


def traceback(error, rank=None, line=20, call=None, outermost="<module>"):
    """Return a traceback as Python prints it, or as torch does once a rank has joined."""
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/app/train.py", line 90, in {outermost}\n    main()\n'
        f'  File "/app/train.py", line {line}, in main\n    work()\n    ^^^^^^\n'
    )
    if call:
        text += f'  File "{TORCH}/distributed/distributed_c10d.py", line 9, in {call}\n    wait()\n'
    return labelled("" if rank is None else f"[rank{rank}]: ", f"{text}{error}\n")


def gloo(*ranks, error=TIMED_OUT, call="all_reduce"):
    return "".join(traceback(error, rank, 30, call) for rank in ranks)


def watchdog(*ranks, seq=100, op="ALLREDUCE", size=64, group="0", members=None, version=7):
    """Return the timeouts of some ranks, as torch 2.`version` prints them."""
    text = ""
    for rank in ranks:
        local = members.index(rank) if members else rank
        tag = f"[rank{rank}]:[E301 10:30:00.12 " if version >= 2 else "[E "
        sizes = f"NumelIn={size}, NumelOut={size}, " if version else ""
        message = (
            f"[Rank {local}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
            f"OpType={op}, {sizes}Timeout(ms)=600000) ran for 600010 milliseconds before timing "
            "out.\n"
        )
        text += f"{tag}ProcessGroupNCCL.cpp:632] {message}"
        if version == 4:
            text += (
                f"{tag}ProcessGroupNCCL.cpp:1664] [PG 1 Rank {local}] Exception (either an error "
                f"or timeout) detected by watchdog at work: {seq}, last enqueued NCCL work: "
                f"{seq + 2}, last completed NCCL work: {seq - 1}.\n"
            )
        elif version > 4:
            text += (
                f"{tag}ProcessGroupNCCL.cpp:2268] [PG ID 1 PG GUID {group}(some) Rank {local}]  "
                f"failure detected by watchdog at work sequence id: {seq} PG status: last enqueued "
                f"work: {seq + 2}, last completed work: {seq - 1}\n"
            )
        text += f"  what():  Process group watchdog thread terminated with exception: {message}"
    return text


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E301 10:30:01.5 ProcessGroupNCCL.cpp:1858] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed "
        f"NCCL work: {completed}.This is most likely caused by incorrect usages of collectives\n"
    )


def torchrun(statuses, host="n1", first=0, summary=True, pids=4000):
    """Return torchrun's last words. The first of `statuses`, by rank, is its "Root Cause"."""
    root, *others = statuses
    api = "0301 10:31:00.1 7 torch/distributed/elastic/multiprocessing/api.py:900] "
    stopped = [rank for rank in others if statuses[rank] == -15]
    text = "".join(f"W{api}Sending process {pids + r} closing signal SIGTERM\n" for r in stopped)
    text += f"E{api}failed (exitcode: {statuses[root]}) local_rank: {root - first} "
    text += f"(pid: {pids + root}) of binary: python\n"
    if not summary:
        return text
    text += traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    for rank in (*others, root):
        text += "Root Cause (first observed failure):\n" if rank == root else ""
        text += f"[0]:\n  host      : {host}\n  rank      : {rank} (local_rank: {rank - first})\n"
        text += f"  exitcode  : {statuses[rank]} (pid: {pids + rank})\n  error_file: <N/A>\n"
    return text


def cancelled(reason=" DUE TO TIME LIMIT", time="2026-03-01T12:00:00", job=77):
    return f"slurmstepd: error: *** STEP {job}.0 ON n1 CANCELLED AT {time}{reason} ***\n"


def nccl(host, text):
    return f"{host}:41:52 [0] transport/net_ib.cc:253 NCCL WARN NET/IB : {text}\n"


def write(folder, files):
    """Write a log, or several given by name, and return the path to analyse."""
    for name, text in (files if isinstance(files, dict) else {"job.log": files}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder if isinstance(files, dict) else folder / "job.log"


def snapshot(path):
    return inputs.read([path], None, lambda more, total: None)


def report(path):
    """Return the text for a log, on one line."""
    return " ".join(examine(snapshot(path), None, False).split())


def verdict(path):
    """Return the kind, and the ranks or else the hosts that are blamed."""
    found = snapshot(path)
    incident = json.loads(examine(found, None, True))
    if incident is None:
        return None
    assert not incident["proven"] or found.ranks
    blamed = [one["host"] if one["rank"] is None else one["rank"] for one in incident["suspects"]]
    assert any(line.startswith("> ") for line in incident["evidence"]) or found.ranks
    return incident["kind"], blamed
