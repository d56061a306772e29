"""Generates programs whose three ranks go over to Flight Recorder at different steps, or never."""

import random

from jobs import WORLD, blamed, forked

RANKS, STEPS = 3, 8
FAULTS = ("none", "stall", "mismatch")
# A rank is over its budget at every look, and looks at every step from its own `moment` on.
EAGER = """\
from _hangwatch_agent import process
from _hangwatch_agent.hooks import budget
budget.MAX_CALLS_PER_S = budget.MAX_SHARE = budget._FIRST_CALL_S = -1
budget._FREQUENT_PER_S = 1e-9
"""
_HELPERS = """\
ones, groups = torch.ones, [dist.group.WORLD, dist.new_group([0, 1]), dist.new_group([1, 2])]
ops, sixes = torch.ops._c10d_functional, [ones(6), ones(6)]  # Their wrappers import Dynamo.
def scattered(group):
    name, size = group.group_name, group.size()
    [*map(ops.wait_tensor, ops.reduce_scatter_tensor_coalesced(sixes, "sum", size, name))]
def parts(group):
    return [ones(2) for _ in range(group.size())]
def message(group, source, target):
    if rank in (source, target):
        dist.send(ones(2), target, group) if rank == source else dist.recv(ones(2), source, group)
def exchange(group):
    peers = [peer for peer in dist.get_process_group_ranks(group) if peer != rank]
    calls = [dist.P2POp(op, ones(2), p, group) for p in peers for op in (dist.isend, dist.irecv)]
    [work.wait() for work in dist.batch_isend_irecv(calls)]
def coalesced(group):
    with dist._coalescing_manager(group):
        dist.all_reduce(ones(2), group=group), dist.all_reduce(ones(3), group=group)
def step(number):
    dist.all_reduce(values := ones(4)), values.tolist()
    budget.LOOK_EVERY_S = 0 if number >= moment else 1e9
    hangwatch.step()
def show_counts():
    process.rank.count_calls()
    for key, channel in process.rank._channels.items():
        if "/group/" in key and process.rank.journal.issued(channel):
            os.write(1, f"count {key} {process.rank.journal.issued(channel)}\\n".encode())
    os.write(1, f"rank {rank} {bool(process.rank.unhooked)}\\n".encode())
"""
_CALLS = (
    "dist.all_reduce(ones(3), group={g})",
    "dist.all_reduce(ones(5), group={g}, async_op=True).wait()",
    "dist.broadcast(ones(2), {a}, {g})",
    "dist.all_gather(parts({g}), ones(2), {g})",
    "dist.reduce_scatter(ones(2), parts({g}), group={g})",
    "dist.all_to_all_single(ones(6), ones(6), group={g})",
    "dist.gather(ones(2), parts({g}) if rank == {a} else None, {a}, {g})",
    "dist.scatter(ones(2), parts({g}) if rank == {a} else None, {a}, {g})",
    "dist.all_gather_object(parts({g}), rank, {g})",
    "ops.wait_tensor(ops.all_gather_into_tensor(ones(2), {g}.size(), {g}.group_name))",
    "scattered({g})",
    "coalesced({g})",
    "exchange({g})",
    "dist.barrier({g})",
    "message({g}, {a}, {b})",
)


class Program:
    """The program for a seed. `culprit` is the rank that has the fault."""

    def __init__(self, seed, backend):
        draw = random.Random(seed)
        self.fault, self.culprit = FAULTS[seed % len(FAULTS)], draw.randrange(RANKS)
        # At least one rank goes over in time, whether or not a new group hooks it again.
        moments = draw.sample([0, draw.randrange(STEPS), draw.choice([2, 4, 99])], RANKS)
        calls = _CALLS + ("dist.monitored_barrier({g})",) * (backend == "gloo")
        members, lines = [[0, 1, 2], [0, 1], [1, 2]], [f"moment = {moments}[rank]"]
        new_group_at = draw.randrange(3, STEPS + 3)
        for step in range(STEPS):
            if step == new_group_at:
                members.append([0, 2])
                lines.append("groups.append(dist.new_group([0, 2]))")
            for _ in range(draw.randint(2, 6)):
                index = draw.randrange(len(members))
                a, b = draw.sample(members[index], 2)
                call = draw.choice(calls).format(g=f"groups[{index}]", a=a, b=b)
                lines.append(f"if rank in {members[index]}: {call}")
            lines.append(f"step({step})")
        fault = {
            "stall": "time.sleep(999)",
            "mismatch": "dist.broadcast(ones(4), 0), time.sleep(999)",
        }
        lines.append("show_counts()")
        if self.fault != "none":
            lines.append(f"if rank == {self.culprit}: {fault[self.fault]}  # here")
        lines += ["step(99)", "dist.destroy_process_group()", ""]
        self.source = WORLD + EAGER + _HELPERS + "\n".join(lines)

    def check(self, job):
        """Run it, and assert that the counts agree and that the verdict is right."""
        timeout = "2m" if self.fault == "none" else "8s"
        job.write(self.source).start(forked(RANKS), [f"--timeout=train={timeout}"])
        if self.fault == "none":
            job.assert_healthy()
        else:
            incident = job.verdict()
            kind = "lagging_rank" if self.fault == "stall" else "collective_mismatch"
            assert (incident["kind"], blamed(incident)) == (kind, [(self.culprit, job.line())])
        said = {tuple(line.split()) for line in job.stdout.splitlines()}
        channels = [key for word, key, _ in said if word == "count"]
        assert channels and len(channels) == len(set(channels)), job.stdout
        assert any(value == "True" for word, _, value in said if word == "rank"), job.stdout
