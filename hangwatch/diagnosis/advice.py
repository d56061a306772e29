"""What to try, in the terms of the framework in use."""

import signal
from collections.abc import Collection, Iterable, Mapping

from hangwatch.diagnosis.gpus import by_rank
from hangwatch.diagnosis.reading import own_frames, passes, place, where
from hangwatch.diagnosis.suspects import stuck_children, waits_for_workers
from hangwatch.model import Call, Ending, RankState, Snapshot
from hangwatch.runtime import words

# The first framework that the rank has imported decides. Each builds on those after it.
_SETTINGS = {
    "llamafactory": {
        "timeout": "ddp_timeout in LLaMA-Factory's arguments",
        "workers": "dataloader_num_workers: 0",
        "map": "preprocessing_num_workers: 1",
    },
    "transformers.trainer": {
        "timeout": "TrainingArguments(ddp_timeout=...)",
        "workers": "TrainingArguments(dataloader_num_workers=0)",
        "uneven": "TrainingArguments(dataloader_drop_last=True) or a max_steps that all reach",
    },
    "lightning": {
        "timeout": "DDPStrategy(timeout=...)",
        "uneven": "Trainer(limit_train_batches=...) at a count that all reach",
    },
    "pytorch_lightning": {"timeout": "DDPStrategy(timeout=...)"},
    "accelerate": {
        "timeout": "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=...)])",
        "uneven": "accelerator.join_uneven_inputs, or even_batches=True",
    },
    "deepspeed": {"timeout": "deepspeed.init_distributed(timeout=...)"},
    "torch": {
        "timeout": "init_process_group(timeout=...)",
        "workers": "DataLoader(num_workers=0)",
        "map": "map(num_proc=None)",
        "uneven": "DistributedSampler(drop_last=True), or `with model.join()`",
    },
}


def setting(frameworks: Collection[str], purpose: str) -> str:
    used = (names for name, names in _SETTINGS.items() if name in frameworks or name == "torch")
    return next(names[purpose] for names in used if purpose in names)


def for_stuck(states: Iterable[RankState]) -> list[str]:
    return list(dict.fromkeys(line for state in states for line in _for_one_stuck(state)))[:3]


def _for_one_stuck(state: RankState) -> list[str]:
    children = stuck_children(state)
    found = []
    for process in (state.process, *children):
        awaits = process.awaits
        kind = awaits.kind if awaits and not waits_for_workers(process) else None
        if process.state == "stopped":
            found.append(
                f"Resume it with `kill -CONT {process.pid}`, and find out what stopped it."
            )
        elif process.state == "disk":
            found.append("Check the mounts that it uses, and dmesg.")
        elif process.holds_gil:
            found.append("One call into C does not return. Bound its input, or run it in a child.")
        elif awaits and kind == "build" and not awaits.holders:
            found.append("Unless another node is building, delete the lock file.")
        elif awaits and kind == "lock" and state.beat.pid in awaits.holders:
            found.append("The rank itself holds the lock. Release it before it is needed again.")
        elif kind == "lock":
            found.append("Have the holder release the lock. On a shared mount it may be elsewhere.")
        elif kind == "stdin":
            found.append("Remove the prompt or the breakpoint: nobody can answer it.")
        elif kind == "socket":
            found.append("Check that peer, and give the call a timeout.")
        elif kind == "pipe":
            found.append("Check the pipe's other end. Read a child's output with communicate().")
    if passes(state.process.stack, "/torch/utils/data/dataloader.py") and state.children:
        forked = any(len(own_frames(c)) < len(c.stack) and c.stack[0].user for c in children)
        lock = "A forked worker inherits any lock that was held at the fork. " if forked else ""
        found.append(
            f"{lock}To see if workers are the cause: {setting(state.beat.frameworks, 'workers')}."
        )
    elif state.beat.phase == "data" and children:
        found.append(
            f"To see if the workers are the cause: {setting(state.beat.frameworks, 'map')}."
        )
    if not found and not state.process.python:
        found.append("Read that rank's own log, or rerun the job under hangwatch for its stack.")
    elif not found:
        phase = state.beat.phase
        found.append(f"If this is only slow, allow it more time with --timeout {phase}=DURATION.")
    return found


def for_mismatch(snapshot: Snapshot, calls: Mapping[int, Call], blamed: list[int]) -> list[str]:
    odd = calls[blamed[0]]
    usual = next((call for rank, call in calls.items() if rank not in blamed), calls[blamed[-1]])
    frameworks = snapshot.ranks[blamed[0]].beat.frameworks
    if odd.op in ("send", "recv"):
        return ["Give the receiver's tensor the size and the dtype of the sender's."]
    if odd.op == usual.op and odd.site == usual.site:
        return ["Give this call the same size, dtype, root and reduce op on every rank."]
    if any(call.site[-1].function == "backward" for call in (odd, usual) if call.site):
        return [
            "Some ranks are still training while others have gone on. Decide to stop or to skip "
            "on all ranks together, and give each as many batches: "
            f"{setting(frameworks, 'uneven')}."
        ]
    frame = place(usual.site)
    before = f" before {where(frame)}" if frame else ""
    return [f"The ranks took different branches{before}. Decide it on all ranks together."]


def for_ending(state: RankState, ending: Ending) -> list[str]:
    found = []
    if ending.signal == signal.SIGKILL:
        found.append(
            "SIGKILL is most often the out-of-memory killer: see dmesg and the job's limit."
        )
    elif ending.signal == signal.SIGBUS:
        found.append("SIGBUS is most often a full /dev/shm: enlarge it, or use fewer workers.")
    elif ending.how == "exception":
        found.append("Mend this error first. What the other ranks report follows from it.")
    elif ending.how not in ("signal", "unknown") and not state.beat.failed:
        found.append(
            "Let all ranks leave together, or exit with an error so that the launcher acts."
        )
    if not state.beat.dead:
        found.append(
            "Start helper threads with daemon=True, so that they cannot keep a rank alive."
        )
    return found


def for_unheard(snapshot: Snapshot) -> list[str]:
    if snapshot.homes:
        return ["Check that the launcher can reach that node, and read the node's own log."]
    started = len(snapshot.ranks)
    return [
        f"The world size is {snapshot.size}, but {started} started. Check the launcher's count."
    ]


def for_communication(snapshot: Snapshot, states: list[RankState], first: bool) -> list[str]:
    """`first`: no collective of the job's has ever finished."""
    if not first:
        return ["Check the network and the GPUs (dmesg, nvidia-smi), and set NCCL_DEBUG=WARN."]
    if not any(count.channel.backend == "nccl" for s in states for count in s.beat.counts):
        return [
            "Check that the ranks can reach each other: MASTER_ADDR, the firewall, and "
            "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
        ]
    users: dict[str, list[int]] = {}
    gpus = by_rank(snapshot)
    for state in states:
        if (gpu := gpus.get(state.beat.rank)) and not gpu.guessed:
            users.setdefault(gpu.uuid, []).append(state.beat.rank)
    shared = next((ranks for ranks in users.values() if len(ranks) > 1), None)
    own_gpu = (
        f"{words.ranks(shared).capitalize()} use one GPU"
        if shared
        else "Give each rank its own GPU"
    )
    found = [f"{own_gpu}: call torch.cuda.set_device(local_rank) before the first collective."]
    peer = "If NCCL_P2P_DISABLE=1 frees this first collective, turn off PCI ACS or the IOMMU."
    wires = "Name the right network in NCCL_SOCKET_IFNAME, and try NCCL_IB_DISABLE=1."
    across = len({state.beat.host for state in states}) != 1 or not states[0].beat.host
    rest = [wires, peer] if across else [peer]
    return found + rest if shared else rest + found


def for_slowness(part: str) -> str:
    if "data" in part:
        return "Look for reads that cost more as the index grows, a full cache, or a busy disk."
    if "communication" in part:
        return "No late rank was seen, so check the network: other traffic, and the links' errors."
    return "Look for what grows with each step at that line: a list, a cache, or new shapes."
