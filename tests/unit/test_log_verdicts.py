"""Whom `hangwatch analyze` blames for a log, and above all whom it does not."""

import pickle
import random
import re

import msgspec
import pytest
from dumps import DONE, OPEN, dump
from logs import (
    CLOSED,
    START,
    TIMED_OUT,
    TORCH,
    TRAINING,
    cancelled,
    dump_signal,
    gloo,
    labelled,
    nccl,
    report,
    snapshot,
    torchrun,
    traceback,
    verdict,
    watchdog,
    write,
)

from hangwatch.diagnosis import diagnose
from hangwatch.model import saved
from hangwatch.report import page, render

BAD = "ValueError: bad label"
PORT_DOWN = nccl("n2", "mlx5_1:1 Got non-fatal async event: port error(10)")
PORT_UP = nccl("n2", "mlx5_1:1 Got non-fatal async event: port active(9)")
RETRIES = nccl("n1", "Got completion from peer 10.0.0.2<4121> with status=12 opcode=0")
ALL = watchdog(0, 1, 2, 3)
NOBODY = ("communication_stall", [])
HANDLING = (
    "[rank2]: \n[rank2]: During handling of the above exception, another exception occurred:\n"
)
DESYNC = "\t     [2] finished collective #99, but didn't join collective #100 (count from 1)\n"
CUDA = (
    "[rank2]:[E301 10:30:00.1 ProcessGroupNCCL.cpp:1899] [PG ID 0 PG GUID 0(default_pg) Rank 2] "
    "Process group watchdog thread terminated with exception: CUDA error: {}\n"
)
DEEPSPEED = "[2026-03-01 10:00:00,1] [INFO] [launch.py:1:main] "
DEEPSPEED_START = f"{DEEPSPEED}nnodes=1, num_local_procs=3, node_rank=0\n" + "".join(
    f"{DEEPSPEED}process 5{rank} spawned with command: ['python', '--local_rank={rank}']\n"
    for rank in range(3)
)
DEEPSPEED_END = (
    f"{DEEPSPEED}Killing subprocess 50\n{DEEPSPEED}['--local_rank=2'] exits with return code = 1\n"
)
STORE = "torch.distributed.DistStoreError: wait timeout after 9ms, keys: /default_pg/0//cpu//0/{}"
RAY = "\x1b[36m(Worker pid=7{0}, ip=10.0.0.{0})\x1b[0m "
RAY_NODE = "The node with node id: ab and ip: 10.0.0.5 has been marked dead because\n"

AGENT_ERROR = traceback("torch.distributed.DistNetworkError: Failed to recv", call="run").replace(
    "distributed_c10d.py", "elastic/agent/server/api.py"
)


def stamped(*times):
    return "".join(f"2026-03-01 {time},5 INFO step 7 loss 0.5\n" for time in times)


def joining(key):
    return traceback(STORE.format(key), call="init_process_group")


CASES = {
    # A node or a port
    "node failure": (
        ALL + "srun: error: Node failure on n[7-8]\n" + cancelled(" DUE TO NODE FAILURE, SEE"),
        ("node_lost", ["n7", "n8"]),
    ),
    "node failure, and NCCL's farewell": (
        "srun: error: Node failure on n7\n" + cancelled("")
        + "n1:4:5 [0] NCCL INFO comm 0x55 rank 0 nranks 8 cudaDev 0 busId 1 - Abort COMPLETE\n",
        ("node_lost", ["n7"]),
    ),
    "node failure without a name": (cancelled(" DUE TO NODE FAILURE"), ("node_lost", [])),
    "ray loses a node": (RAY_NODE + gloo(0, error=CLOSED), ("node_lost", ["10.0.0.5"])),
    "ray lives on without a node": (RAY_NODE + TRAINING, None),
    "port": (TRAINING + PORT_DOWN + RETRIES + ALL, ("communication_stall", ["n2"])),
    "port that came back": (PORT_DOWN + PORT_UP + TRAINING + ALL, NOBODY),
    "port that the job does not need": (PORT_DOWN + TRAINING + ALL, NOBODY),
    "port in a healthy job": (TRAINING + PORT_DOWN, None),
    "ports of a switch": ("".join(PORT_DOWN.replace("n2", n) for n in "abc") + ALL, NOBODY),
    "retries accuse nobody": (RETRIES + ALL, NOBODY),
    **{
        event: (nccl("n2", f"mlx5_1:1 {event}") + ALL, ("communication_stall", ["n2"]))
        for event in (
            "Got async error event: port error", "async fatal event: local catastrophic error"
        )
    },
    "fault of one queue": (nccl("n2", "mlx5_1:1 async fatal event on QP (0x1): x") + ALL, NOBODY),
    # A rank's own failure
    "raised": (
        traceback(BAD, 2) + gloo(0, 1, error=CLOSED) + torchrun({0: 1, 1: 1, 2: -15}),
        ("rank_exited", [2]),
    ),
    "raised, printed after its victims": (
        gloo(0, 1, error=CLOSED) + traceback(BAD, 2),
        ("rank_exited", [2]),
    ),
    "raised, and timed out in its clean-up": (
        gloo(0, 1) + traceback(BAD, 2) + HANDLING + gloo(2, call="barrier"),
        ("rank_exited", [2]),
    ),
    "raised before joining": (traceback(BAD) + torchrun({1: 1, 0: -15}), ("rank_exited", [1])),
    "raised among victims without ranks": (
        traceback(BAD) + traceback(CLOSED) + torchrun({0: 1, 1: -15}),
        ("rank_exited", []),
    ),
    "raised only when it was ended": (
        watchdog(0, 1, 3) + traceback("EOFError: Ran out of input", 1),
        ("lagging_rank", [2]),
    ),
    "under deepspeed": (DEEPSPEED_START + traceback(BAD) + DEEPSPEED_END, ("rank_exited", [])),
    "one error everywhere": (
        traceback(BAD) * 3 + torchrun({0: 1, 1: 1, 2: 1}),
        ("rank_exited", [0, 1, 2]),
    ),
    "caught": (traceback(BAD, outermost="load") + TRAINING, None),
    "caught at the top": (traceback(BAD) + TRAINING, None),
    "caught long before a hang": (
        labelled("1: ", traceback(BAD)) + labelled("0: ", TRAINING + watchdog(0)) + "2: x\n"
        + labelled("1: ", watchdog(1)),
        ("lagging_rank", [2]),
    ),
    "caught just before a hang": (
        labelled("1: ", traceback(BAD) + watchdog(1)) + labelled("0: ", watchdog(0)) + "2: x\n",
        ("lagging_rank", [2]),
    ),
    "printed, then alone in a barrier": (
        labelled("1: ", traceback(BAD) + watchdog(1, size=1)) + labelled("0: ", watchdog(0)),
        ("rank_exited", [1]),
    ),
    "caught before other metrics": (traceback(BAD) + "global_step=5 train_loss=0.3\n", None),
    "raised, and wandb sums up": (
        labelled("1: ", traceback(BAD) + "wandb: train/loss 0.3\n"),
        ("rank_exited", [1]),
    ),
    "aborted by a cuda error": (
        "  what():  CUDA error: misaligned address\n" + torchrun({1: -6, 0: -15}),
        ("rank_exited", [1]),
    ),
    "caught before other work": (traceback(BAD) + "shard written\n" * 600, None),
    "caught timeout": (traceback(TIMED_OUT, outermost="probe") + TRAINING, None),
    "peers of a dead rank stand in different calls": (
        "".join(
            CUDA.replace("2]", f"{rank}]").replace("CUDA", "NCCL").format("remote process exited")
            + watchdog(rank, seq=seq).splitlines(True)[1]
            for rank, seq in enumerate((99, 100, 100))
        ),
        NOBODY,
    ),
    "a victim's status beside a crash": (
        TRAINING
        + gloo(0, 2, error=CLOSED)
        + "srun: error: n2: task 3: Segmentation fault\n"
        + "srun: error: n1: tasks 0-2: Exited with exit code 1\n",
        ("rank_exited", [3]),
    ),
    "only the victims' node has a summary": (
        torchrun({3: -11}, host="n2", first=2, summary=False, pids=7000) + torchrun({0: 1, 1: 1}),
        ("rank_exited", []),
    ),
    "cuda error": (CUDA.format("an illegal memory access") + watchdog(0, 1), ("rank_exited", [2])),
    "peer's cuda error": (CUDA.format("Invalid access of peer GPU memory over nvlink"), NOBODY),
    "nccl out of memory": (
        traceback("torch.distributed.DistBackendError: NCCL error in: x, unhandled cuda error", 1)
        + "[rank1]: Last error:\n[rank1]: Cuda failure 2 'out of memory'\n",
        ("rank_exited", [1]),
    ),
    "killed": (gloo(0, error=CLOSED) + torchrun({1: -9, 0: 1, 2: -15}), ("rank_exited", [1])),
    "killed by its launcher": (
        ALL + "Sending process 4001 closing signal SIGTERM\n" + torchrun({0: -6, 1: -9}),
        NOBODY,
    ),
    "crashed, with the same pids on each node": (
        torchrun({3: -11, 2: -15}, "n2", first=2, pids=3998)
        + gloo(0, error=CLOSED) + torchrun({0: 1, 1: -15}),
        ("rank_exited", [3]),
    ),
    "out of memory, and the script says done": (
        START + "srun: error: n2: task 1: Out Of Memory\nTraining finished\n",
        ("rank_exited", ["n2"]),
    ),
    "only the launcher's lines": (torchrun({0: -6, 1: -15}), ("rank_exited", [])),
    "status 1 without its error": (torchrun({0: 1, 1: -15}), ("rank_exited", [])),
    "status 1 beside the errors of its peers": (
        TRAINING + gloo(0, error=CLOSED) + torchrun({1: 1, 0: 1}),
        ("rank_exited", [1]),
    ),
    "status 1 in a log without its beginning": (
        gloo(0, error=CLOSED) + torchrun({1: 1, 0: 1}),
        NOBODY,
    ),
    "task crashes": (
        "srun: error: n2: task 3: Segmentation fault (core dumped)\nsrun: Terminating StepId=7.0\n"
        + cancelled("") + "srun: error: n1: tasks 0-1: Killed\n",
        ("rank_exited", [3]),
    ),
    "task that is a node": (
        START + "srun: error: n2: task 1: Out Of Memory\n",
        ("rank_exited", ["n2"]),
    ),
    "mpirun": (
        "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 11 (Segm",
        ("rank_exited", [3]),
    ),
    "ray train": (
        "[Rank 1,3 Error Snippet]:\n" + traceback(BAD, outermost="train_fn"),
        ("rank_exited", [1, 3]),
    ),
    "ray train, whose controller is no rank": (
        labelled("(Controller pid=9) ", traceback("KeyError: 1") + "[Rank 1 Error Snippet]:\n")
        + labelled("(Controller pid=9) ", traceback(TIMED_OUT, outermost="train_fn")),
        ("rank_exited", []),
    ),
    "ray worker": (
        RAY.format(1) + "[rank1]:[W301 x] y\n"
        "A worker died or was killed. Worker IP address: 10.0.0.1 Worker PID: 71",
        ("rank_exited", [1]),
    ),
    # Different calls
    "other call": (watchdog(0, 1, 3) + watchdog(2, op="BROADCAST"), ("collective_mismatch", [2])),
    "other size": (watchdog(0, size=1) + watchdog(1, 2, 3), ("collective_mismatch", [0])),
    "no majority": (watchdog(0) + watchdog(1, size=1), ("collective_mismatch", [])),
    "no sure majority": (
        "world_size=8\n" + watchdog(0, 1) + watchdog(2, size=1),
        ("collective_mismatch", []),
    ),
    "sizes differ by right": (
        watchdog(0, 1, op="ALLTOALL_BASE") + watchdog(2, op="ALLTOALL_BASE", size=3),
        NOBODY,
    ),
    "messages differ by right": (watchdog(0, 1, op="RECV") + watchdog(2, op="SEND"), NOBODY),
    "calls of different groups": (
        watchdog(0, 1, 2, group="1") + watchdog(3, size=1, group="2", members=[3, 4]),
        NOBODY,
    ),
    "other call on gloo": (gloo(0, 2) + gloo(1, call="barrier"), ("collective_mismatch", [1])),
    # Behind or silent
    "behind": (watchdog(0, 1) + dump_signal(2, 99, 99), ("lagging_rank", [2])),
    "behind on 2.13": (
        watchdog(0, 1).replace("102, ", "102, last started work: 100 (ALLREDUCE), ")
        + "world_size=8\n" + dump_signal(2, 99, 99),
        ("lagging_rank", [2]),
    ),
    "about to time out": (watchdog(0, 1) + dump_signal(2, 100, 99), NOBODY),
    "one rank is ahead": (watchdog(0) + dump_signal(1, 99, 99) + dump_signal(2, 99, 99), NOBODY),
    "stuck in the call before": (watchdog(0, 1, 3) + watchdog(2, seq=99), ("lagging_rank", [2])),
    "several are stuck in the call before": (watchdog(0, 1, 2) + watchdog(3, 4, seq=99), NOBODY),
    "finished one call more": (watchdog(0, 1, 3) + watchdog(2, seq=101), NOBODY),
    "desync report": ("world_size=8\n" + watchdog(0) + DESYNC, ("lagging_rank", [2])),
    "desync report of a call that some have finished": (
        "world_size=8\n" + watchdog(0) + "- [0] joined but didn't finish collective #99\n" + DESYNC,
        NOBODY,
    ),
    "desync report of a subgroup": (
        watchdog(4, 5, group="2", members=[4, 5, 6]) + DESYNC,
        ("lagging_rank", [6]),
    ),
    "desync report of an unknown group": (
        "world_size=8\n" + watchdog(0, group="2") + DESYNC,
        NOBODY,
    ),
    **{
        f"silent on 2.{version}": (
            watchdog(0, 1, 2, version=version) + torchrun({0: -6, 1: -15, 2: -15, 3: -15}),
            ("lagging_rank", [3]),
        )
        for version in (0, 2, 4, 7)
    },
    "silent, and torchrun loses its store": (
        watchdog(0, 1, 3) + torchrun({0: -6}) + AGENT_ERROR,
        ("lagging_rank", [2]),
    ),
    "only torchrun fails": (AGENT_ERROR, NOBODY),
    "silent in a subgroup": (
        watchdog(1, 5, 13, group="3", members=[1, 5, 9, 13]),
        ("lagging_rank", [9]),
    ),
    "silent in a subgroup on 2.4": (
        watchdog(1, 5, 13, members=[1, 5, 9, 13], version=4),
        ("lagging_rank", [9]),
    ),
    "ranks here and there are ended before their timeouts": (
        watchdog(*{*range(16)} - {1, 9, 13}) + torchrun({0: -6, 1: -15, 9: -15, 13: -15}),
        NOBODY,
    ),
    "one timeout, in a job of unknown size": ("0: x\n" + labelled("1: ", watchdog(1)), NOBODY),
    "numbers of a subgroup on 2.0": ("world_size=8\n" + watchdog(0, 1, 3, version=0), NOBODY),
    "numbers of two groups on 2.0": (
        "world_size=4\n" + watchdog(0, 1, version=0) + watchdog(0, seq=7, version=0),
        NOBODY,
    ),
    "one node's log": ("world_size=8\n" + watchdog(*range(6)), NOBODY),
    "silent on a node whose torchrun gives no summary": (
        gloo(0) + torchrun({0: 1}) + "Sending process 77 closing signal SIGTERM\n",
        ("lagging_rank", [1]),
    ),
    "one rank's log": ("world_size=2\n" + watchdog(0), NOBODY),
    "silent, but its error is cut off": (gloo(0, 1) + torchrun({2: 1, 0: 1, 1: 1}), NOBODY),
    "silent, but aborted": (watchdog(0, 1) + torchrun({0: -6, 1: -6, 2: -6}), NOBODY),
    "ended before it could print": (gloo(0, error=CLOSED) + torchrun({0: 1, 1: -15}), NOBODY),
    "hidden by ray": (watchdog(0, 1, 3) + "[repeated 2x across cluster]\n", NOBODY),
    "numbered output is no rank": (ALL + "4: done\n", NOBODY),
    "never joined": (joining(2) * 2 + torchrun({0: 1, 1: 1}), ("missing_rank", [2])),
    "never joined, and a victim is ended before it can exit": (
        joining(2) * 2 + torchrun({1: 1, 0: -15}),
        ("missing_rank", [2]),
    ),
    "left before joining": (
        f"{DEEPSPEED_START}{DEEPSPEED}Process 51 exits successfully.\n"
        + joining(0) * 2 + DEEPSPEED_END,
        ("missing_rank", [1]),
    ),
    "all wait alike": (ALL + torchrun({2: -6, 0: -15, 1: -15, 3: -15}), NOBODY),
    # An end from outside
    "time limit": (stamped("11:59:40", "11:59:50") + cancelled(), None),
    "ranks fail as they are ended": (
        TRAINING + cancelled(" DUE TO PREEMPTION") + gloo(0, error=CLOSED) + traceback(BAD, 1)
        + "srun: error: n1: task 0: Killed\n",
        None,
    ),
    "long silence": (stamped("09:00:00", "09:00:10") + cancelled(), ("all_stalled", [])),
    "other time zone": (stamped("09:59:40", "09:59:50") + cancelled(), None),
    "slow steps": (stamped("10:00:00", "10:45:00", "11:30:00") + cancelled(), None),
    "later lines have no time": (stamped("09:00:00", "09:00:10") + TRAINING + cancelled(), None),
    "just stops": (TRAINING, None),
    "empty": ("", None),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_verdict(tmp_path, name):
    text, expected = CASES[name]
    assert verdict(write(tmp_path, text)) == expected


@pytest.mark.parametrize("name", [name for name, (_, expected) in CASES.items() if expected])
def test_quotes_are_true_and_a_saved_snapshot_gives_the_same_verdict(tmp_path, name):
    found = snapshot(write(tmp_path, CASES[name][0]))
    lines = CASES[name][0].split("\n")
    incident = render(diagnose(found), found)
    for quote in (line for line in incident.evidence if line.startswith("> ")):
        number, _, text = quote.removeprefix("> line ").partition(": ")
        assert text[-40:] in lines[int(number) - 1]
    again = saved.read_snapshot(msgspec.json.encode(found))
    assert render(diagnose(again), again) == incident


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "raised",
            ['"Root Cause" names a victim. Rank 0', "rank 2 raised ValueError at train.py:20"],
        ),
        ("one error everywhere", ["all 3 ranks raised", "singles out rank 0 by chance"]),
        ("node failure", ["merely the first node"]),
        ("all wait alike", ["does not tell who", "Try: put `hangwatch` before"]),
        ("hidden by ray", ["RAY_DEDUP_LOGS=0"]),
        ("retries accuse nobody", ["n1 could not reach 10.0.0.2"]),
        ("long silence", ["reached its time limit after 3 h without output"]),
        ("time limit", ["no fault", "time limit after 10 s without output"]),
        ("ranks fail as they are ended", ["was preempted", "its last lines carry no time"]),
        ("other time zone", ["after 2 h without output", "a difference of time zones"]),
        ("empty", ["the log is empty"]),
        ("just stops", ["line 5: step 4", "a hang prints nothing"]),
    ],
)
def test_what_the_report_says(tmp_path, name, phrases):
    text = report(write(tmp_path, CASES[name][0]))
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_the_watchdogs_stack_gives_the_line_and_the_phase(tmp_path):
    def timeout(rank, op, line):
        return watchdog(rank, op=op) + (
            f"[rank{rank}]:[E301 10:30:00.2 x.cpp:8] Stack trace of the failed collective: \n"
            f"#0 save from {TORCH}/distributed/checkpoint/state_dict_saver.py:30\n"
            f"#1 main from /app/train.py:{line}\n#2 <module> from /app/train.py:90\n\n"
        )

    log = timeout(0, "GATHER", 71) + timeout(1, "ALLREDUCE", 55) + timeout(2, "ALLREDUCE", 55)
    text = report(write(tmp_path, log))
    assert "HANG in checkpoint" in text and "rank 0 was at train.py:71 in main" in text
    assert "Ranks 1-2 timed out in ALLREDUCE #100 at train.py:55" in text


def test_only_faults_of_hardware_make_a_bad_node(tmp_path):
    def bad_nodes(text):
        return diagnose(snapshot(write(tmp_path, text))).bad_nodes

    end = torchrun({2: -6}, host="n3")
    assert bad_nodes(CUDA.format("uncorrectable ECC error encountered") + end) == ["n3"]
    assert bad_nodes(CUDA.format("device-side assert triggered") + end) == []
    assert bad_nodes(CASES["port"][0]) == ["n2"]


def test_a_log_that_is_cut_anywhere_or_lacks_a_line_names_no_innocent_rank(tmp_path):
    lines = (START + watchdog(0, 1, 3) + torchrun({0: -6, 1: -6, 3: -6, 2: -15})).splitlines(True)
    cuts = [lines[:end] for end in range(len(lines))]
    for kept in cuts + [lines[:at] + lines[at + 1 :] for at in range(len(lines))]:
        found = verdict(write(tmp_path, "".join(kept)))
        assert found is None or found[1] in ([], [2])


@pytest.mark.parametrize(
    "text",
    [ALL + torchrun({0: -6, 2: -15}), TRAINING + gloo(0, 1, 2, 3) + torchrun({0: 1, 2: 1})],
    ids=["nccl", "gloo"],
)
def test_a_line_that_is_cut_short_does_not_single_out_its_rank(tmp_path, text):
    lines = text.splitlines()
    [at] = (n for n, line in enumerate(lines) if re.match(r".rank2.*(Watchdog|Timed out)", line))
    for end in range(8, len(lines[at]), 3):
        cut = "\n".join([*lines[:at], lines[at][:end], *lines[at + 1 :]])
        assert verdict(write(tmp_path, cut)) == NOBODY, lines[at][:end]


def test_scrambled_logs_never_crash(tmp_path):
    lines = [line for text, _ in CASES.values() for line in text.splitlines()]
    rng = random.Random(0)
    for _ in range(100):
        at = rng.randrange(len(lines))
        picked = lines[at : at + 25] + rng.sample(lines, 8)
        cut = (line[: rng.randrange(200)] if rng.random() < 0.1 else line for line in picked)
        text = "".join(line + rng.choice(("\n", "\n", "\n", "\r", "")) for line in cut)
        assert report(write(tmp_path, text)).startswith("hangwatch: ")


def test_dumps_beside_a_log_decide_where_it_cannot(tmp_path):
    dumps = {f"trace_{r}": pickle.dumps(dump([DONE] if r == 2 else [DONE, OPEN])) for r in range(4)}
    write(tmp_path, dumps)
    log = write(tmp_path, watchdog(0, seq=2) + torchrun({0: -6}))
    assert verdict(log) == verdict(tmp_path) == ("lagging_rank", [2])
    assert "names a victim" in report(log) and "were read too" in report(log)
    # The log has the cause, of which the dumps show only the effect.
    assert verdict(write(tmp_path, traceback(BAD, 2) + watchdog(0, seq=2))) == ("rank_exited", [2])
    # They are of another run.
    assert verdict(write(tmp_path, watchdog(0, seq=900))) == NOBODY
    assert verdict(write(tmp_path, TRAINING)) is None
    # A folder of dumps keeps its verdict, whatever else lies there.
    assert verdict(tmp_path) == ("lagging_rank", [2])
    write(
        tmp_path, {"slurm-1.out": traceback(BAD, 0), "slurm-2.out": "", "catalog": bytes(range(9))}
    )
    assert verdict(tmp_path) == ("lagging_rank", [2])


def test_a_logs_text_stays_text(tmp_path):
    log = write(tmp_path, traceback("ValueError: <script>x</script>\x1b]0;title\x07\u202e{0}", 1))
    assert "\x1b" not in report(log) and "\u202e" not in report(log)
    found = snapshot(log)
    html = page.render(render(diagnose(found), found), found, None).decode()
    assert "&lt;script&gt;x" in html and "<script>" not in html
