"""The advice that several reasons share, in the terms of the framework that the job uses."""

import signal
from collections.abc import Collection, Iterable, Sequence

from hangwatch.model import Count, Ending, RankState, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import FirstCollective
from hangwatch.model.suspects import Obstacle
from hangwatch.runtime import words

# How each framework names a setting. A framework comes before those that it builds on, so the
# first one that the rank has imported and that has the setting is the one that the user sees.
_SETTINGS = {
    "llamafactory": {
        "timeout": "ddp_timeout in LLaMA-Factory's arguments",
        "workers": "dataloader_num_workers: 0",
        "map": "preprocessing_num_workers: 1",
        "unused": "ddp_find_unused_parameters: true",
    },
    "transformers.trainer": {
        "timeout": "TrainingArguments(ddp_timeout=...)",
        "workers": "TrainingArguments(dataloader_num_workers=0)",
        "uneven": "TrainingArguments(dataloader_drop_last=True) or a max_steps that all reach",
        "unused": "TrainingArguments(ddp_find_unused_parameters=True)",
    },
    "lightning": {
        "timeout": "DDPStrategy(timeout=...)",
        "uneven": "Trainer(limit_train_batches=...) at a count that all reach",
        "unused": "DDPStrategy(find_unused_parameters=True)",
    },
    "pytorch_lightning": {
        "timeout": "DDPStrategy(timeout=...)",
        "unused": "DDPStrategy(find_unused_parameters=True)",
    },
    "accelerate": {
        "timeout": "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=...)])",
        "uneven": "accelerator.join_uneven_inputs, or even_batches=True",
        "unused": "DistributedDataParallelKwargs(find_unused_parameters=True)",
    },
    "deepspeed": {"timeout": "deepspeed.init_distributed(timeout=...)"},
    "torch": {
        "timeout": "init_process_group(timeout=...)",
        "workers": "DataLoader(num_workers=0)",
        "map": "map(num_proc=None)",
        "uneven": "shard with DistributedSampler(drop_last=True), or use DDP's `with model.join()`",
        "unused": "DistributedDataParallel(find_unused_parameters=True)",
    },
}

LEAVE_TOGETHER = "Let all ranks leave together, or exit with an error so that the launcher acts."
SAME_BRANCH = "Make every rank take the same branch there: decide it on all together."
STUCK_GPU = "Look for an Xid in dmesg. To see the kernel's line, rerun with CUDA_LAUNCH_BLOCKING=1."
REACH_RAY = "install hangwatch at the same path on every node, and let them reach the driver's"
SHOW_STEPS = "call hangwatch.step() after each step, or give the loop a tqdm bar"
_SIGKILL = "SIGKILL is most often the out-of-memory killer: see dmesg and the job's limit."
_MAX_LINES = 3
_TEST_WORKERS = "To see if workers are the cause: {workers}."
_OBSTACLES = {
    "stopped": "Resume it with `kill -CONT {pid}`, and find out what stopped it.",
    "disk": "Check the mounts that it uses, and dmesg.",
    "gil": "One call into C does not return. Bound its input, or run it in a child.",
    "gpu": STUCK_GPU,
    "stale build": "Unless another node is building, delete the lock file.",
    "own lock": "The rank itself holds the lock. Release it before it is needed again.",
    "lock": "Have the holder release the lock. On a shared mount it may be elsewhere.",
    "stdin": "Remove the prompt or the breakpoint: nobody can answer it.",
    "socket": "Check that peer, and give the call a timeout.",
    "pipe": "Check the process at the pipe's other end.",
    "own output": (
        "Whatever started this process does not read its output. Read stdout and stderr at the "
        "same time, as communicate() does, or send them to a file."
    ),
    "worker error": (
        "Mend that error first. Then hand such errors to whoever waits, so that the job fails "
        "instead of hanging."
    ),
    "killed child": _SIGKILL,
    "failed child": "Find out why the child ended: look for its error in this rank's log.",
    "lost job": (
        "A Pool waits for ever for the job of a dead worker. ProcessPoolExecutor raises instead."
    ),
    "inherited pipe": "The child has ended, but a process that it started keeps its pipe open.",
    "silent end": "It ended without answering. Have the waiting side check that it is still alive.",
    "local deadlock": "These wait for each other. Break the circle: none of them can go on.",
    "unread queue": (
        "It cannot end until what it puts in the queue is read. Empty the queue before the join."
    ),
    "never told to stop": "It still waits for input. Tell it to stop before waiting for its end.",
    "blocked loop": "A blocking call holds up every task of its loop. Give that call a timeout.",
    "unanswered await": (
        "Find out why that await gets no answer, and bound it with asyncio.wait_for."
    ),
    "loader": _TEST_WORKERS,
    "forked loader": (
        f"A forked worker inherits any lock that was held at the fork. {_TEST_WORKERS}"
    ),
    "map workers": "To see if the workers are the cause: {map}.",
    "no stack": "Read that rank's own log, or rerun the job under hangwatch for its stack.",
    "working": "It is at work. If it is only slow, allow it more with --timeout {phase}=DURATION.",
}


def setting(frameworks: Collection[str], purpose: str) -> str:
    """Return how the outermost of these frameworks names the setting for a purpose."""
    used = (names for name, names in _SETTINGS.items() if name in frameworks or name == "torch")
    return next(names[purpose] for names in used if purpose in names)


def for_obstacles(obstacles: Iterable[Obstacle]) -> list[str]:
    """Return the advice for stuck ranks. There is none if nothing shows what holds them up."""
    lines: dict[str, None] = {}
    for one in (known for known in obstacles if known.kind != "unknown"):
        names = {purpose: setting(one.frameworks, purpose) for purpose in ("workers", "map")}
        lines[_OBSTACLES[one.kind].format(pid=one.pid, phase=one.phase, **names)] = None
        if len(lines) == _MAX_LINES:
            break
    return list(lines)


def for_unseen_work(snapshot: Snapshot) -> list[str]:
    """Return the advice for a stall in which a rank has kept working without any visible step."""
    stall, beats = snapshot.stall, snapshot.beats.values()
    ages_s = (b.worked_age_s for b in beats if b.unseen and not b.step)
    if stall and any(age_s is not None and age_s < stall.stalled_for_s / 2 for age_s in ages_s):
        return [f"The job keeps running, but shows no steps. If it is healthy, {SHOW_STEPS}."]
    return []


def for_divergence(finding: Finding) -> list[str]:
    """Return the advice for an earlier extra or skipped call, which replaces a reason's own."""
    if finding.divergence is None or finding.divergence.odd_call is None:
        return []
    return [SAME_BRANCH]


def for_ending(state: RankState, ending: Ending) -> list[str]:
    """Return the advice for a rank that crashed or left its script."""
    found = []
    if ending.signal == signal.SIGKILL:
        found.append(_SIGKILL)
    elif ending.signal == signal.SIGBUS:
        found.append("SIGBUS is most often a full /dev/shm: enlarge it, or use fewer workers.")
    elif ending.signal == signal.SIGABRT and ending.thread == "native":
        found.append(
            "A C++ thread aborted, as NCCL's watchdog does after a CUDA error: see this rank's "
            "log. For such an error's own line, rerun with CUDA_LAUNCH_BLOCKING=1."
        )
    elif ending.error is not None and ending.error.type_name == "BdbQuit":
        found.append(
            "The debugger quit, as it does when it has no input. Remove the forgotten breakpoint."
        )
    elif ending.how == "exception":
        found.append("Mend this error first. What the other ranks report follows from it.")
    elif ending.how not in ("signal", "unknown") and not state.beat.failed:
        found.append(LEAVE_TOGETHER)
    if state.beat.left and any(not (t.main or t.daemon) for t in state.process.threads):
        found.append(
            "Start helper threads with daemon=True, so that they cannot keep a rank alive."
        )
    return found


def for_communication(first: FirstCollective | None, counts: Sequence[Count] = ()) -> list[str]:
    """Return the advice for a call that does not finish. `first` is set if no call ever has.

    `counts` are those of a rank that waits, and show its backends.
    """
    if first is None:
        backends = {count.channel.backend for count in counts if count.channel.kind == "group"}
        if backends == {"gloo"}:
            return ["Check the network between these ranks, and dmesg on their nodes."]
        return ["Check the network and the GPUs (dmesg, nvidia-smi), and set NCCL_DEBUG=WARN."]
    if not first.nccl:
        return [
            "Check that the ranks can reach each other: MASTER_ADDR, the firewall, and "
            "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
        ]
    links = ["If NCCL_P2P_DISABLE=1 frees this first collective, turn off PCI ACS or the IOMMU."]
    if first.several_hosts:
        links.insert(0, "Name the right network in NCCL_SOCKET_IFNAME, and try NCCL_IB_DISABLE=1.")
    remedy = "call torch.cuda.set_device(local_rank) before the first collective."
    if first.sharing_gpu:
        return [f"{words.ranks(first.sharing_gpu).capitalize()} use one GPU: {remedy}", *links]
    return links if first.own_gpus else [*links, f"Give each rank its own GPU: {remedy}"]
