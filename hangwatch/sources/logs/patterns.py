"""The lines that tell of a failure, in one table. Tracebacks are read by `tracebacks.py`.

A pattern's named groups are fields of `Clue`, or `local` and `task`, which `identity.py` turns into
ranks, or one of the few that `fields.py` converts. Every repetition has an upper bound, so that no
line can make a pattern slow. Each row has a sample in tests/unit/test_log_patterns.py.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from hangwatch.model.logs import DEFAULT_GROUP, ClueKind


class Row(NamedTuple):
    """One kind of line."""

    name: str
    source: str  # the code that prints it
    # A heading is no clue itself. Its fields go to its writer's next exit or traceback.
    kind: ClueKind | Literal["heading"]
    mark: str  # a piece of text that every such line has
    pattern: re.Pattern[str]
    fixed: Mapping[str, object]
    # Whether the whole log is searched for the mark. That takes time, so a line that always comes
    # near another, or near the start, is only looked for there.
    sought: bool


def _row(
    name: str,
    source: str,
    kind: ClueKind | Literal["heading"],
    mark: str,
    pattern: str = "",
    sought: bool = False,
    **fixed: object,
) -> Row:
    for short, text in _SHORTHANDS.items():
        pattern = pattern.replace(short, text)
    return Row(name, source, kind, mark, re.compile(pattern or re.escape(mark)), fixed, sought)


_SHORTHANDS = {
    # `[Rank 1]` until torch 2.2, then `[PG 1 Rank 1]`, and `[PG ID 1 PG GUID 9(tp) Rank 1]` from
    # 2.5. Only the GUID is the same on all members, and the rank is always the group's.
    "<PG>": r"\[(?:PG (?:ID )?(?P<number><N>)(?: PG GUID (?P<group>\w{1,64}))?[^\[\]]{0,80}? )?"
    r"Rank (?P<group_rank><RANK>)\] {1,2}",
    "<NCCL>": r"(?<![\w.-])(?P<host><HOST>):(?P<pid><N>):<N> \[<N>\] .{0,120}?"
    r"NCCL WARN NET/\w{1,9} ?: ",
    "<EVENT>": r"(?:(?P<detail>\w{1,40}:\d{1,3}) )?(?:Got )?(?:non-fatal )?async (?:error |fatal )?"
    r"event ?: ",
    "<SRUN>": r"srun: error: (?P<host>[\w.,\[\]-]{1,999}): tasks? (?P<task>[\d,-]{1,999}): ",
    "<HOST>": r"[\w.-]{1,99}",
    "<RANKS>": r"(?P<ranks>\d[\d, ]{0,3000})",
    "<RANK>": r"\d{1,6}",
    "<N>": r"\d{1,18}",
}
_WATCHDOG = "torch, ProcessGroupNCCL.cpp"
_DESYNC = "torch, TraceUtils.h"
_TORCHRUN = "torch, distributed/elastic"
_DEEPSPEED = "DeepSpeed, launcher/launch.py"
_SRUN = "Slurm, srun/launch.c"
_MPIRUN = "Open MPI, help-orterun.txt and help-errmgr-base.txt"
_INFINIBAND = "NCCL, transport/net_ib"

# fmt: off
ROWS = (
    # torch's collectives and store
    _row("watchdog", _WATCHDOG, "timeout", "Watchdog caught collective operation timeout",
         r"\[Rank (?P<group_rank><RANK>)\] Watchdog caught collective operation timeout"
         r"(?:: WorkNCCL\((?:SeqNum=(?P<seq><N>), )?OpType=(?P<op>[A-Z_]{1,40}),"
         r"(?: NumelIn=(?P<elements><N>),)?)?", sought=True),
    _row("status", _WATCHDOG, "counts", "last enqueued",
         r"<PG>[^\[\]]{0,80}?work(?: sequence id)?: (?P<seq><N>)(?:,| PG status:) last enqueued "
         r"(?:NCCL )?work: (?P<enqueued>-?<N>), (?:last started work: [^,]{1,80}, )?"
         r"last completed (?:NCCL )?work: (?P<completed>-?<N>)"),
    _row("call site", _WATCHDOG, "call site", "Stack trace of the failed collective:"),
    _row("dump signal", _WATCHDOG, "counts", "Last enqueued NCCL work",
         r"<PG>Received a [^\[\]]{0,200}?Last enqueued NCCL work: (?P<enqueued>-?<N>), "
         r"last completed NCCL work: (?P<completed>-?<N>)", sought=True),
    _row("watchdog error", _WATCHDOG, "error", "watchdog thread terminated with exception",
         r"<PG>[^\[\]]{0,20}watchdog thread terminated with exception: "
         r"(?P<error>(?:CUDA|NCCL) .{1,300})", sought=True, fatal="yes"),
    _row("cuda abort", "torch, c10/cuda/CUDAException.cpp", "error", "what():  CUDA error",
         r"what\(\):  (?P<error>CUDA error.{1,300})", sought=True, fatal="yes"),
    _row("never joined", _DESYNC, "awaited", "are the lagging ranks",
         r"ranks \[<RANKS>\] are the lagging ranks"),
    _row("did not join", _DESYNC, "awaited", "but didn't join collective",
         r"\[<RANKS>\] finished collective #(?P<seq><N>), but didn't join"),
    _row("did not finish", _DESYNC, "unfinished", "joined but didn't finish",
         r"\[<RANKS>\] joined but didn't finish collective #(?P<seq><N>)"),
    _row("fingerprint", "torch, ProcessGroupWrapper.cpp", "timeout", "Detected mismatch between",
         r"ranks\. Rank (?P<group_rank><RANK>) is running collective: CollectiveFingerPrint\("
         r"SequenceNumber=(?P<seq><N>),? ?OpType=(?P<op>\w{1,40})", detail="mismatch"),
    _row("monitored barrier", "torch, ProcessGroupGloo.cpp", "awaited", "failed to pass monitored",
         r"Ranks? <RANKS> failed to pass monitoredBarrier"),
    # Rank 0 is left out, since it writes its key only once all have reached its store.
    _row("store key", "torch, TCPStore.cpp; gloo, tcp/context.cc", "awaited", "wait timeout after",
         r"keys: \S{0,99}?/default_pg/0//cpu//0/(?:rank_)?(?!0)(?P<ranks><RANK>)\b",
         group=DEFAULT_GROUP, op="init_process_group"),
    _row("store clients", "torch, TCPStore.cpp", "size", "clients joined",
         r"/(?P<size><RANK>) clients joined"),
    _row("gloo abort", "gloo, tcp/pair.cc", "lost", "op.preamble.length <= op.nbytes"),
    # NCCL's warnings, which name a host and no rank
    _row("port down", _INFINIBAND, "port", "NCCL WARN NET/",
         r"<NCCL><EVENT>(?:port error|local catastrophic error)", sought=True, status=1),
    _row("port up", _INFINIBAND, "port", "NCCL WARN NET/", r"<NCCL><EVENT>port active", status=0),
    _row("completion", _INFINIBAND, "network", "NCCL WARN NET/",
         r"<NCCL>Got completion from peer (?P<detail>[\w.:%-]{1,99})<\d{1,5}> with "
         r"(?:error |status=)(?:\w{1,40}\()?(?P<status>\d{1,3})", sought=True),
    # How many ranks there are
    _row("world size", "DeepSpeed, Megatron-LM and most scripts", "size", "orld",
         r"(?i)world[_ ]size['\"]?(?: ?[=:] ?| \.{3,60} )(?P<size><RANK>)\b"),
    _row("world size variable", "the environment, as scripts print it", "size", "WORLD_SIZE",
         r"WORLD_SIZE['\"]?[=:] ?['\"]?(?P<size><RANK>)\b"),
    _row("communicator", "NCCL, init.cc", "size", "NCCL INFO",
         r" n[rR]anks (?P<size><RANK>) (?!.{0,99}(?:Abort|Destroy))"),
    _row("gloo peers", "gloo, tcp/context.cc", "size", "Expected number of connected peer ranks",
         r"peer ranks is : (?P<peers><RANK>)(?:\[|$)"),
    _row("lightning", "Lightning, utilities/distributed.py", "size", "processes registered",
         r"Starting with (?P<size><RANK>) processes"),
    # torchrun
    _row("torchrun start", "torch, distributed/run.py", "start",
         "Setting OMP_NUM_THREADS environment variable", sought=True, launcher="torchrun"),
    _row("torchrun restart", _TORCHRUN, "start", "will restart worker group", launcher="torchrun"),
    _row("torchrun stop", _TORCHRUN, "stop", " closing signal SIG",
         r"Sending process (?P<pid><N>) closing signal", sought=True, launcher="torchrun"),
    _row("torchrun signal", _TORCHRUN, "outside", "death signal, shutting down",
         launcher="torchrun"),
    _row("torchrun failure", _TORCHRUN, "exit", "failed (exitcode: ",
         r"failed \(exitcode: (?P<status>-?<N>)\) local_rank: (?P<local><RANK>) "
         r"\(pid: (?P<pid><N>)\)", sought=True, launcher="torchrun", first=True),
    _row("root cause", _TORCHRUN, "heading", "Root Cause (first observed failure)", first=True),
    _row("summary host", _TORCHRUN, "heading", "host  ", r"host {2,9}: (?P<host><HOST>)"),
    _row("summary rank", _TORCHRUN, "heading", "(local_rank: ",
         r"rank {2,9}: (?P<rank><RANK>) \(local_rank: (?P<local><RANK>)\)"),
    _row("summary exit", _TORCHRUN, "exit", "exitcode  :",
         r"exitcode  : (?P<status>-?<N>) \(pid: (?P<pid><N>)\)", launcher="torchrun"),
    _row("spawn error", "torch, multiprocessing/spawn.py", "heading", "terminated with the foll",
         r"-- Process (?P<local><RANK>) terminated with", fatal="yes"),
    # DeepSpeed. The command in its last line is that of the last rank, whichever rank has failed.
    _row("deepspeed start", "DeepSpeed, launcher/runner.py", "start", ":main] cmd = ",
         sought=True, launcher="deepspeed"),
    _row("deepspeed node", _DEEPSPEED, "seen", "num_local_procs=",
         r"num_local_procs=<N>, node_rank=0\b", launcher="deepspeed", rank=0, local=0),
    _row("deepspeed spawn", _DEEPSPEED, "seen", "spawned with command",
         r"process (?P<pid><N>) spawned with command: .{0,999}?--local_rank=(?P<local><RANK>)",
         launcher="deepspeed"),
    _row("deepspeed stop", _DEEPSPEED, "stop", "Killing subprocess ", sought=True,
         launcher="deepspeed"),
    _row("deepspeed failure", _DEEPSPEED, "exit", "exits with return code",
         r"exits with return code = (?P<status>-?<N>)", launcher="deepspeed"),
    _row("deepspeed success", _DEEPSPEED, "exit", "exits successfully",
         r"Process (?P<pid><N>) exits successfully", launcher="deepspeed", status=0),
    _row("deepspeed signal", _DEEPSPEED, "outside", "Main process received SIG",
         launcher="deepspeed"),
    # Slurm. A CANCELLED line names merely the first node of the step.
    _row("node failure", _SRUN, "node", "srun: error: ",
         r"srun: error: Node failure on (?P<host>[\w.,\[\]-]{1,999})", sought=True),
    _row("task exit", _SRUN, "exit", "srun: error: ",
         r"<SRUN>(?:Exited with exit code (?P<status><N>)|(?!Out Of)(?P<signal>[A-Z][a-z ]{3,30}))",
         launcher="srun"),
    _row("task memory", _SRUN, "oom", "srun: error: ", r"<SRUN>Out Of Memory", launcher="srun"),
    _row("step memory", "Slurm, task_cgroup_memory.c", "oom", "kill event",
         r"Detected <N> oom[_-]kill event"),
    _row("step end", _SRUN, "stop", "srun: ",
         r"srun: .{0,40}?(?:Terminating (?:StepId|job step)|Job step aborted|got SIGCONT|"
         r"forcing job)", launcher="srun"),
    _row("cancelled", "Slurm, slurmstepd/req.c", "outside", " CANCELLED AT ",
         r"\*\*\* (?:STEP|JOB) (?P<job><N>)\S{0,20} ON (?P<host><HOST>) CANCELLED AT \S{1,30}"
         r"(?: DUE (?:TO|to) (?P<detail>[A-Z][A-Za-z ]{1,40}[A-Za-z]))?", sought=True,
         launcher="slurm"),
    # mpirun
    _row("mpirun signal", _MPIRUN, "exit", "noticed that process rank",
         r"process rank (?P<task><RANK>) with PID <N> on node (?P<host><HOST>) exited on"
         r"(?: signal (?P<signal>\d{1,2}))?", sought=True, launcher="mpirun", first=True),
    _row("mpirun process", _MPIRUN, "heading", "Process name: [",
         r"Process name: \[\S{1,99},(?P<task><RANK>)\]", sought=True),
    _row("mpirun status", _MPIRUN, "exit", "Exit code:    ", r"Exit code: {4}(?P<status><N>)",
         launcher="mpirun", first=True),
    _row("mpirun daemon", _MPIRUN, "node", "Remote daemon: [",
         r"Remote daemon: \S{1,99} on node (?P<host><HOST>)", sought=True),
    # Ray
    _row("ray node", "Ray, gcs_node_manager.cc", "node gone", "has been marked dead because",
         r"and (?:address|ip): (?P<host>[\w.:-]{1,99}) ", sought=True),
    _row("ray worker", "Ray, node_manager.cc", "exit", "A worker died or was killed",
         r"Worker IP address: (?P<host>[\w.:]{1,45}) .{0,40}?Worker PID: (?P<pid><N>)",
         sought=True, launcher="ray"),
    _row("ray memory", "Ray, node_manager.cc", "oom", "due to the node running low on memory"),
    _row("ray start", "Ray Train, worker_group.py", "start", "Started training worker group",
         sought=True, launcher="ray"),
    _row("ray rank", "Ray Train, worker_group.py", "seen", "world_rank=",
         r"\((?:node_id=\w{1,64}, )?ip=(?P<host>[\w.:]{1,45}), pid=(?P<pid><N>)\) "
         r"world_rank=(?P<rank><RANK>)", launcher="ray"),
    _row("ray train error", "Ray Train, worker_group/poll.py", "heading", "[Rank ",
         r"^\[Rank <RANKS>(?:Error Snippet)?\]:?$", fatal="yes"),
    _row("ray repeats", "Ray, ray_logging/__init__.py", "hidden", "x across cluster]",
         detail="ray"),
    # Tracebacks that end no process
    _row("thread", "CPython, threading.py and errors.c", "heading", "Exception i",
         r"Exception (?:in thread|ignored)", fatal="no"),
)
# fmt: on
