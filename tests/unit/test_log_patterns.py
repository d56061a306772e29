"""Each row of the table of patterns, on a line in the shape that its source prints."""

import re

import pytest
from logs import START, cancelled, dump_signal, nccl, watchdog

from hangwatch.sources.logs import labels, parsing, times, tracebacks
from hangwatch.sources.logs.patterns import ROWS

PG = "[PG ID 2 PG GUID 9(tp) Rank 1] "
SRUN = "srun: error: n[1-2]: tasks 0,2-3: "
# By the row's name: a line, and the values of the pattern's groups in their order.
SAMPLES = {
    "watchdog": (watchdog(3), "3 100 ALLREDUCE 64"),
    "status": (watchdog(3, group="5"), "1 5 3 100 102 99"),
    "call site": ("Stack trace of the failed collective: ", ""),
    "dump signal": (dump_signal(2, 7, -1), "0 0 2 7 -1"),
    "watchdog error": (
        PG + "Process group watchdog thread terminated with exception: CUDA error: x",
        "2 9 1 CUDA error: x",
    ),
    "cuda abort": ("  what():  CUDA error: misaligned address", "CUDA error: misaligned address"),
    "never joined": ("To our best knowledge, ranks [1, 3] are the lagging ranks that", "1, 3"),
    "did not join": ("[2] finished collective #4, but didn't join collective #5", "2 4"),
    "did not finish": ("- [0, 1] joined but didn't finish collective #4", "0, 1 4"),
    "fingerprint": (
        "Detected mismatch between collectives on ranks. Rank 1 is running collective: "
        "CollectiveFingerPrint(SequenceNumber=6, OpType=BARRIER), but Rank 0 is running",
        "1 6 BARRIER",
    ),
    "monitored barrier": ("[Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 9 ms", "1, 2"),
    "store key": ("wait timeout after 9ms, keys: /default_pg/0//cpu//0/rank_12", "12"),
    "store clients": ("Timed out after 9 seconds waiting for clients. 2/3 clients joined.", "3"),
    "gloo abort": ("[enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 8 vs 4", ""),
    "port down": (nccl("n2", "Got async event : port error"), "n2 41"),
    "port up": (nccl("n2", "mlx5_0:1 Got non-fatal async event: port active(9)"), "n2 41 mlx5_0:1"),
    "completion": (
        nccl("n1", "Got completion from peer 10.0.0.2<99> with status=IBV_WC_RETRY_EXC_ERR(12)"),
        "n1 41 10.0.0.2 12",
    ),
    "world size": ("  world_size ........... 256", "256"),
    "world size variable": ("WORLD_SIZE=16", "16"),
    "communicator": ("n1:4:5 [0] NCCL INFO comm 0x55 rank 0 nranks 8 cudaDev 0", "8"),
    "gloo peers": (
        "[Gloo] Rank 0 is connected. Expected number of connected peer ranks is : 2",
        "2",
    ),
    "lightning": ("All distributed processes registered. Starting with 4 processes", "4"),
    "torchrun start": (START, ""),
    "torchrun restart": ("Worker group FAILED. 2/3 attempts left; will restart worker group", ""),
    "torchrun stop": ("Sending process 59 closing signal SIGTERM", "59"),
    "torchrun signal": ("Received 15 death signal, shutting down workers", ""),
    "torchrun failure": ("failed (exitcode: -6) local_rank: 1 (pid: 60) of binary", "-6 1 60"),
    "root cause": ("Root Cause (first observed failure):", ""),
    "summary host": ("  host      : n1.cluster", "n1.cluster"),
    "summary rank": ("  rank      : 9 (local_rank: 1)", "9 1"),
    "summary exit": ("  exitcode  : -15 (pid: 77)  (SIGTERM)", "-15 77"),
    "spawn error": ("-- Process 1 terminated with the following error:", "1"),
    "deepspeed start": ("[INFO] [runner.py:618:main] cmd = python -u -m", ""),
    "deepspeed node": ("nnodes=1, num_local_procs=3, node_rank=0", ""),
    "deepspeed spawn": ("process 7 spawned with command: ['python', '--local_rank=2']", "7 2"),
    "deepspeed stop": ("Killing subprocess 725", ""),
    "deepspeed failure": ("['python', '--local_rank=2'] exits with return code = -9", "-9"),
    "deepspeed success": ("Process 727 exits successfully.", "727"),
    "deepspeed signal": ("Main process received SIGTERM, exiting", ""),
    "node failure": ("srun: error: Node failure on gpu[3-4]", "gpu[3-4]"),
    "task exit": (SRUN + "Exited with exit code 2", "n[1-2] 0,2-3 2"),
    "task memory": (SRUN + "Out Of Memory", "n[1-2] 0,2-3"),
    "step memory": ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", ""),
    "step end": ("srun: Terminating StepId=7.0", ""),
    "cancelled": (cancelled(" DUE to SIGNAL Terminated"), "77 n1 SIGNAL Terminated"),
    "mpirun signal": (
        "prterun noticed that process rank 1 with PID 9 on node n2 exited on",
        "1 n2",
    ),
    "mpirun process": ("  Process name: [[4121,1],3]", "3"),
    "mpirun status": ("  Exit code:    2", "2"),
    "mpirun daemon": ("  Remote daemon: [[4121,0],1] on node n2", "n2"),
    "ray node": ("node id: ab and ip: 10.0.0.5 has been marked dead because the", "10.0.0.5"),
    "ray worker": (
        "A worker died or was killed. Worker IP address: 10.0.0.1 Worker port: 1 Worker PID: 71",
        "10.0.0.1 71",
    ),
    "ray memory": ("1 worker(s) were killed due to the node running low on memory.", ""),
    "ray start": ("Started training worker group of size 2: ", ""),
    "ray rank": ("- (ip=10.0.0.1, pid=71) world_rank=3, local_rank=1", "10.0.0.1 71 3"),
    "ray train error": ("[Rank 1,3 Error Snippet]:", "1,3 "),
    "ray repeats": ("loss 0.1 [repeated 15x across cluster]", ""),
    "thread": ("Exception in thread Thread-1 (produce):", ""),
}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_row_reads_its_line(row):
    line, expected = SAMPLES[row.name]
    assert row.source and row.mark in line
    assert " ".join(filter(None, row.pattern.search(line).groups())) == expected


def test_no_pattern_repeats_without_bound():
    modules = (labels, parsing, times, tracebacks)
    patterns = [p for module in modules for p in vars(module).values() if isinstance(p, re.Pattern)]
    for pattern in patterns + [row.pattern for row in ROWS]:
        bare = re.sub(r"\\.|\[(?:\\.|[^]\\])+\]", "x", pattern.pattern)
        assert not re.search(r"[*+]|,}", bare), pattern.pattern
