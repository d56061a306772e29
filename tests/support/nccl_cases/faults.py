"""Programs for GPUs that hang or crash."""

from textwrap import dedent

from .case import DDP, FSDP, GRAPH, INIT, MESH, NET, PIPELINE, RANK, REPLICATED, TRAIN, Case

TIMING = {"TORCH_NCCL_ENABLE_TIMING": "1"}
STARTING = {"phases": ("startup",), "timeout_s": 10}
ENDLESS_KERNEL = "torch.cuda._sleep(2**44)"


def on_rank(rank, statement="time.sleep(999)"):
    return f"if rank == {rank}:\n    {statement}  # here\n"


def midway(rank, statement="time.sleep(999)"):
    """Return a script's end, where one rank runs the statement between spells of training."""
    return f"train()\n{on_rank(rank, statement)}train()\n"


def lagging(script, rank, **others):
    return Case(script, "lagging_rank", {rank: "here"}, **others)


def mismatch(script, rank, mark="here", **others):
    return Case(script, "collective_mismatch", {rank: mark}, proven=True, **others)


_START_UP = {
    "a rank never reaches the init that the others pass": Case(
        RANK + on_rank(1) + 'dist.init_process_group("nccl")\ndist.broadcast(ones(4), 0)\n',
        "missing_rank",
        {1: "here"},
        needs_torchrun=True,
        **STARTING,
    ),
    "a rank never reaches an eager init": Case(
        RANK + on_rank(0) + "dist.init_process_group(device_id=torch.cuda.current_device())\n",
        "missing_rank",
        {0: "here"},
        ranks=2,
        needs_torchrun=True,
        **STARTING,
    ),
    "a rank is stuck while the others connect": lagging(
        INIT + on_rank(2) + REPLICATED, 2, **STARTING
    ),
}

_ON_THE_HOST = {
    "a rank is stuck on the host": lagging(DDP + midway(2), 2, says="ranks 0-1 wait for it"),
    "a rank is stuck with blocking waits": lagging(
        DDP + midway(0), 0, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}, says="ranks 1-2 wait for it"
    ),
    "a rank is stopped": lagging(DDP + midway(1, "os.kill(os.getpid(), 19)"), 1, says="stopped"),
    "a rank is stuck before a group's first call": lagging(
        f"{DDP}late = dist.new_group()\ntrain()\n{on_rank(1)}dist.reduce(ones(1), 0, group=late)\n",
        1,
        says="ranks 0,2 wait for it in reduce #1",
    ),
    "a rank of a mesh is stuck": lagging(MESH + midway(2), 2, ranks=4, timeout_s=6),
    "a stage of a pipeline is stuck": lagging(PIPELINE + midway(1), 1, timeout_s=6),
    "a rank of a ring is stuck": lagging(
        INIT
        + NET
        + TRAIN
        + dedent("""\
        ring = [(dist.irecv, rank - 1), (dist.isend, rank + 1)]
        for turn in range(9):
            train(1)
            if (rank, turn) == (0, 4):
                time.sleep(999)  # here
            batch = [dist.P2POp(how, ones(2000), peer % size) for how, peer in ring]
            dist.batch_isend_irecv(batch)[-1].wait()
        """),
        0,
    ),
    "a rank stops replaying a graph": lagging(
        GRAPH + "serve()\n" + on_rank(2) + "serve()\n", 2, **STARTING
    ),
    "a rank stops calling NCCL without torch": lagging(
        RANK
        + NET
        + TRAIN
        + dedent("""\
        from ctypes import CDLL, Structure, byref, c_size_t, c_ubyte, c_void_p
        class Id(Structure):
            _fields_ = [("bytes", c_ubyte * 128)]
        dist.init_process_group(backend="gloo")
        nccl, comm, ids = CDLL("libnccl.so.2"), c_void_p(), [None] * size
        nccl.ncclGetUniqueId(byref(mine := Id()))
        dist.all_gather_object(ids, bytes(mine))
        values = ones(8)
        nccl.ncclCommInitRank(byref(comm), size, Id.from_buffer_copy(ids[0]), rank)
        at, FLOAT, MAX = c_void_p(values.data_ptr()), 7, 2
        for turn in range(9):
            if (rank, turn) == (2, 4):
                time.sleep(999)  # here
            nccl.ncclAllReduce(at, at, c_size_t(8), FLOAT, MAX, comm, None)
            train(1)
        """),
        2,
    ),
}

_MISMATCHES = {
    "a rank has a batch less": mismatch(
        DDP + "train(4 if rank == 0 else 5)\ndist.barrier()  # here\ntrain()\n", 0
    ),
    "a rank gathers another shape": mismatch(
        DDP
        + dedent("""\
        for length in (50, 50, 70 if rank == 2 else 50):
            train(2)
            dist.all_gather(list(ones(size, length)), ones(length))  # here
        train()
        """),
        2,
    ),
    "the hosts run on after a mismatch": mismatch(
        DDP
        + dedent("""\
        dist.reduce(ones(512), 1)
        train(12)
        if rank == 2:
            dist.reduce(ones(512), 1)  # here
        else:
            dist.all_reduce(ones(512))
        train(6, read=False)
        torch.cuda.synchronize()
        """),
        2,
    ),
    # With its other protocols, NCCL may pass this mismatch with wrong data.
    "a sharded rank skips a backward pass": mismatch(
        FSDP + midway(2, "net(ones(2, 16))"),
        2,
        "forward",
        env={"NCCL_PROTO": "LL"},
    ),
    "one rank gathers the sharded weights": mismatch(
        FSDP + "train()\n" + on_rank(0, "net[0].weight.full_tensor().cpu()") + "dist.barrier()\n", 0
    ),
}

_CYCLES = {
    "a rank uses two groups in the other order": Case(
        DDP
        + dedent("""\
        groups = [dist.new_group() for _ in "ab"]
        for turn in range(9):
            if (rank, turn) == (2, 4):
                groups.reverse()
            for group in groups:
                dist.all_reduce(ones(1), group=group)  # here
            train(1)
        """),
        "deadlock",
        {2: "here"},
    ),
    "both ranks send more than a buffer holds": Case(
        DDP
        + dedent("""\
        for how in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
            how(ones(1), 1 - rank)
        for length in (100, 100, 2**24):
            train(2)
            dist.send(ones(length), 1 - rank)  # here
            dist.recv(ones(length), 1 - rank)
        train()
        """),
        "deadlock",
        {0: "here", 1: "here"},
        ranks=2,
    ),
}

_ON_THE_GPU = {
    "a GPU never ends a kernel": Case(
        DDP + midway(2, ENDLESS_KERNEL), "lagging_rank", {2: "backward"}, env=TIMING, says="its GPU"
    ),
    "the only GPU never ends a kernel": Case(
        RANK + NET + TRAIN + midway(0, ENDLESS_KERNEL), "all_stalled", {0: "read"}, ranks=1
    ),
    "the watchdog aborts a rank that waits for a stuck GPU": Case(
        DDP
        + dedent("""\
        train()
        if rank == 1:
            dist.distributed_c10d._set_pg_timeout(__import__("datetime").timedelta(seconds=3))
        """)
        + on_rank(2, ENDLESS_KERNEL)
        + "train()\n",
        "lagging_rank",
        {2: "backward"},
        env=TIMING | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200"},
        timeout_s=300,
        needs_torchrun=True,
        crashes=True,
    ),
    # NCCL's sockets are those that appear while it connects.
    "a link goes silent": Case(
        INIT
        + dedent("""\
        import contextlib, socket
        def network_sockets():
            for fd in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as copy:
                    if copy.family == socket.AF_INET:
                        yield fd
        earlier, void = set(network_sockets()), socket.socketpair()
        """)
        + REPLICATED
        + midway(2, "[os.dup2(void[0].fileno(), fd) for fd in {*network_sockets()} - earlier]"),
        "communication_stall",
        env=TIMING | {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket"},
    ),
}

_CRASHES = {
    "an assertion fails on a GPU": Case(
        DDP + midway(2, "torch._assert_async(ones(1) < 0)"),
        "rank_exited",
        {2: None},  # The error is raised in a later wait, unless the watchdog finds it first.
        proven=True,
        needs_torchrun=True,
        crashes=True,
    ),
    "a rank raises and blocks while it destroys its group": Case(
        DDP
        + dedent("""\
        try:
            train()
            assert rank != 2, "a corrupt shard"  # here
            train()
        finally:
            dist.destroy_process_group()
        """),
        "rank_exited",
        {2: "here"},
        proven=True,
        phases=("shutdown", "train"),  # On a host of its own, the rank gets out.
        says="a corrupt shard",
        crashes=True,
    ),
}

FAULTS = _START_UP | _ON_THE_HOST | _MISMATCHES | _CYCLES | _ON_THE_GPU | _CRASHES
