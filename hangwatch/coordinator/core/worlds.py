"""Sorts the processes that relays report into worlds, and keeps their last heartbeats."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from hangwatch.agent.layout import runs
from hangwatch.coordinator.core.audit import AuditMonitor
from hangwatch.coordinator.core.debugging import DebuggerPause
from hangwatch.coordinator.core.pace import Pace
from hangwatch.coordinator.core.sharing import SharedParts
from hangwatch.coordinator.core.trends import TrendMonitor
from hangwatch.model import MAX_RANKS, RankHeartbeat, RankState, Step
from hangwatch.model.calls import OverBudget
from hangwatch.transport import wire

# The fields of a heartbeat on which the wait-for graph and the length of a timeout depend.
_facts = attrgetter(
    "counts", "phase", "dead", "left", "epoch", "broken", "replaceable", "rank", "unread"
)

MAX_WORLDS = 4096
_MAX_MOVEMENTS = 1024
_LONGEST_RETRY_S = 120.0  # of TCP on Linux


# For each value of `Keepalive.moved` since a node's last heartbeat, when it was last sent.
Movements = dict[tuple[int, int, int], float]


@dataclass(slots=True)
class WorldMember:
    """One process that is a rank of a world, or may turn out to be one."""

    node: str
    beat: RankHeartbeat
    heard_at: float
    movements: Movements  # shared by the members on one node
    bit: int = 0  # the bit that stands for this member in them
    lost: bool = False  # Its node has stopped answering.
    final_state: tuple[RankState, float] | None = None  # how it ended, and when that arrived

    def ages_at(self, now: float) -> tuple[float, float | None, float | None]:
        """Return the time since its last known progress, call and activity."""
        beat, gone_s, bit = self.beat, now - self.heard_at, self.bit
        progress_s = beat.progress_age_s + gone_s
        call_s = None if beat.call_age_s is None else beat.call_age_s + gone_s
        active_s = None if beat.active_age_s is None else beat.active_age_s + gone_s
        for (progressed, called, worked), at in self.movements.items():
            age_s = now - at
            if progressed & bit and age_s < progress_s:
                progress_s = age_s
            if called & bit and (call_s is None or age_s < call_s):
                call_s = age_s
            if worked & bit and (active_s is None or age_s < active_s):
                active_s = age_s
        return progress_s, call_s, active_s

    def beat_at(self, now: float, beat: RankHeartbeat | None = None) -> RankHeartbeat:
        """Return its last heartbeat, or the given one, with the ages brought up to `now`."""
        progress_s, call_s, active_s = self.ages_at(now)
        return replace(
            beat or self.beat, progress_age_s=progress_s, call_age_s=call_s, active_age_s=active_s
        )


@dataclass(eq=False)
class World:
    """The ranks of one launch. Each default group that they create gets its own world number."""

    key: str
    size: int
    members: dict[str, WorldMember] = field(default_factory=dict)
    pace: Pace = field(default_factory=Pace)
    audit: AuditMonitor = field(default_factory=AuditMonitor)
    trends: TrendMonitor = field(default_factory=TrendMonitor)
    by_rank: dict[int, list[str]] = field(default_factory=dict)  # ids that have had the rank
    hosts: dict[int, str] = field(default_factory=dict)  # by rank, kept after members end
    layout: dict[str, list[tuple[int, int, int]]] | None = None  # cache of `ranks_by_host`
    epoch: int = 1  # how many default groups its ranks have created
    # What the ranks have left to Flight Recorder, and which are over budget. Both outlast them too.
    unhooked: set[str] = field(default_factory=set)
    over_budget: dict[int, OverBudget] = field(default_factory=dict)
    changed: bool = True  # Counts or members have changed since the last check.
    numbers: dict[int, int] = field(default_factory=dict)  # by epoch
    beside_others: bool = False  # It has run at the same time as a world that trains.
    trains: bool = False  # One of its ranks has made a training step.
    failed: bool = False  # One of its ranks has.
    interrupted: bool = False  # The scheduler has told its ranks to stop.
    killed: bool = False  # `kill-ranks` has ended it, so its deaths are no fault.
    healing_until: float = 0.0  # After a lost node returns, no deadline applies until then.

    def ranks(self, among: Iterable[WorldMember] | None = None) -> dict[int, WorldMember]:
        """Return the one process that stands for each rank.

        Under a shell, several processes can have the same RANK. One that has joined the process
        group is preferred, and then one that is alive.
        """
        members = self.members.values() if among is None else among
        present = [m for m in members if not (m.beat.replaceable or m.lost)]
        by_rank = {member.beat.rank: member for member in present}
        if len(by_rank) < len(present):
            present.sort(key=lambda member: (member.beat.asked is not None, not member.beat.dead))
            by_rank = {member.beat.rank: member for member in present}
        return by_rank

    def ranks_by_host(self) -> dict[str, list[tuple[int, int, int]]]:
        """Return each host's ranks, as arguments for `range`."""
        if self.layout is None:
            homes: dict[str, list[int]] = {}
            for rank, host in self.hosts.items():
                homes.setdefault(host, []).append(rank)
            self.layout = {host: runs(ranks) for host, ranks in homes.items()}
        return self.layout

    def last_beat(self, member: str) -> RankHeartbeat | None:
        """Return the last heartbeat of the member with this id, as it was sent."""
        found = self.members.get(member)
        return None if found is None else found.beat

    def by_node(self) -> dict[str, list[str]]:
        """Return the ids of the members on each node."""
        ids: dict[str, list[str]] = {}
        for name, member in self.members.items():
            ids.setdefault(member.node, []).append(name)
        return ids

    def lost_members(self) -> list[WorldMember]:
        return [member for member in self.members.values() if member.lost]

    def beats(self, now: float) -> dict[int, RankHeartbeat]:
        """Return each rank's heartbeat, with the ages brought up to `now`."""
        return {rank: member.beat_at(now) for rank, member in self.ranks().items()}

    def note_hooks(self, beat: RankHeartbeat) -> None:
        self.unhooked.update(beat.unhooked)
        if beat.over_budget is None:
            self.over_budget.pop(beat.rank, None)
        else:
            self.over_budget[beat.rank] = beat.over_budget

    def settle_phase(self, beat: RankHeartbeat) -> None:
        """Put a rank that loops without steps, as a sampler does, into its peers' training."""
        if beat.looped_s is None:
            self.trains |= beat.step > 0 and beat.phase == "train"
        elif self.trains:
            beat.phase = "train"

    def _any(self, test: Callable[[RankHeartbeat], object]) -> bool:
        return any(test(member.beat) for member in self.members.values())

    @property
    def joined(self) -> bool:
        """Whether any member has called `init_process_group`."""
        return self._any(lambda beat: beat.asked)

    @property
    def stepped(self) -> bool:
        return self._any(lambda beat: beat.step)

    @property
    def alive(self) -> bool:
        return any(not (member.beat.dead or member.lost) for member in self.members.values())

    @property
    def over(self) -> bool:
        """Whether all ranks have ended, and not just the first before the second has started."""
        if self.alive or self._any(lambda beat: beat.replaceable):
            return False
        if self.joined or self.lost_members() or self._any(lambda beat: beat.failed):
            return True
        return len(self.ranks()) >= self.size


class Worlds:
    """All worlds of a job. A process is known by the id in its heartbeat."""

    def __init__(self) -> None:
        self.all: list[World] = []
        self.furthest_step = 0
        self.stepped_keys: set[str] = set()
        self.worked_unseen_at = -math.inf  # when a process without visible steps last worked
        self._of: dict[str, World] = {}
        self._by_node: dict[str, set[str]] = {}
        self._retired: set[str] = set()
        self._parts = SharedParts()
        self._movements: dict[str, Movements] = {}
        self._numbered = 0
        self.dead_actors: set[str] = set()  # those whose death Ray has called unexpected
        self.pause = DebuggerPause()

    def update(
        self, node: str, beats: list[RankHeartbeat], now: float, clock_s: float | None = None
    ) -> None:
        """Store the heartbeats of all of a node's ranks, and drop any that it no longer reports.

        Steps are timed only if `clock_s`, the node's own clock, is given. The coordinator's clock
        would not do, because a heartbeat can be delayed on its way.
        """
        heard = set()
        movements = self._movements.setdefault(node, {})
        movements.clear()
        self._parts.share(beats)
        # Known processes come first, so that a world is over before its successor's ranks arrive.
        for index, beat in sorted(enumerate(beats), key=lambda item: item[1].id not in self._of):
            if beat.is_ray_worker and not beat.has_rank:
                continue
            heard.add(beat.id)
            self.settle_death(beat)
            if beat.id not in self._retired and (beat.id in self._of or self._may_admit()):
                world = self._place(node, beat)
                world.settle_phase(beat)
                member = world.members.get(beat.id)
                if member is None or member.beat.rank != beat.rank:
                    world.by_rank.setdefault(beat.rank, []).append(beat.id)
                    world.hosts[beat.rank], world.layout = beat.host, None
                if member is None:
                    member = world.members[beat.id] = WorldMember(node, beat, now, movements)
                world.changed = world.changed or _differ(member.beat, beat) or member.lost
                member.beat, member.heard_at, member.lost = beat, now, False
                member.bit, world.epoch = wire.rank_bit(index), max(world.epoch, beat.epoch)
                if beat.gpu is not None and beat.gpu[1] is not None:
                    world.trends.history.note_gpu(beat.gpu[1])
                self.pause.note(member)
                if self.pause.is_recent(now):
                    world.pace.forget(beat.id)  # The pause must not lengthen the timeouts.
                elif clock_s is not None:
                    world.pace.note(beat, clock_s)
                world.audit.note(beat)
                world.note_hooks(beat)
                world.failed |= beat.failed
                self.furthest_step = max(self.furthest_step, beat.step)
                if beat.step:
                    self.stepped_keys.add(world.key)
                if beat.worked_age_s is not None and not (beat.aside or beat.idle):
                    self.worked_unseen_at = max(self.worked_unseen_at, now - beat.worked_age_s)
        for gone in self._by_node.get(node, set()) - heard:
            self._retired.discard(gone)
            self._remove(gone)
        self._by_node[node] = heard

    def settle_death(self, beat: RankHeartbeat) -> None:
        """Mark an actor as failed if Ray says so. Its exit status does not tell."""
        beat.failed |= beat.dead and beat.ray is not None and beat.ray.actor in self.dead_actors

    def of_member(self, member: str) -> World | None:
        return self._of.get(member)

    def _may_admit(self) -> bool:
        return len(self._of) < MAX_RANKS and len(self.all) < MAX_WORLDS

    def note_movement(self, keepalive: wire.Keepalive, now: float) -> None:
        """Note which of a node's ranks have moved since its last message."""
        movements = self._movements[keepalive.node]
        if len(movements) >= _MAX_MOVEMENTS:
            movements.clear()
            movements[-1, -1, -1] = now  # As if all had moved, which raises no alarm.
        movements[keepalive.moved] = now

    def note_steps(
        self, steps: dict[str, list[Step]], clock_offset_s: float, complete: bool, now: float
    ) -> None:
        """Pass new steps to their worlds. They are `complete` if the node leaves none out."""
        for one, made in steps.items():
            if (world := self._of.get(one)) and (made := self.pause.undisturbed(made, now)):
                world.trends.note(world.members[one].beat.rank, made, clock_offset_s, complete, now)

    def _members(self, ids: Iterable[str]) -> list[WorldMember]:
        return [self._of[one].members[one] for one in ids if one in self._of]

    def refresh(self, beats: list[RankHeartbeat], read_at: float) -> None:
        """Store the heartbeats that came with a snapshot, unless newer ones have arrived since."""
        for beat in beats:
            self.pause.note_answer(beat)
            for member in self._members([beat.id]):
                if member.heard_at <= read_at and member.beat.key == beat.key:
                    self._of[beat.id].changed |= _differ(member.beat, beat)
                    member.beat, member.heard_at = beat, read_at

    def keep_final_states(self, states: list[RankState], now: float) -> None:
        """Keep the states of ranks that have just ended, in case their relay ends too."""
        for state in states:
            for member in self._members([state.beat.id]):
                member.final_state = (state, now)

    def on_node(self, node: str) -> list[WorldMember]:
        return self._members(self._by_node.get(node, ()))

    def living_on(self, nodes: Iterable[str]) -> set[World]:
        """Return the worlds that have a live rank on any of these nodes."""
        members = (member for node in nodes for member in self.on_node(node))
        return {self._of[m.beat.id] for m in members if not (m.lost or m.beat.dead)}

    def of_node(self, node: str) -> set[World]:
        return {self._of[one] for one in self._by_node.get(node, ()) if one in self._of}

    def lose(self, node: str) -> bool:
        """Mark a node's ranks as lost, and return whether their world runs on elsewhere."""
        for member in self.on_node(node):
            self._of[member.beat.id].changed = True
            if member.beat.dead or member.beat.left:
                member.beat = replace(member.beat, dead=True, replaceable=False)
            else:
                member.lost = True
        return any(m.lost and self._of[m.beat.id].alive for m in self.on_node(node))

    def regain(self, node: str, silent_s: float, now: float) -> bool:
        """Suspend the deadlines of a node that is back, and return whether it has ranks.

        After an outage, TCP can wait twice as long again before it retries the job's connections.
        """
        worlds = self.of_node(node)
        for world in worlds:
            world.healing_until = now + min(2 * silent_s, _LONGEST_RETRY_S)
        return bool(worlds)

    def _place(self, node: str, beat: RankHeartbeat) -> World:
        key = beat.id if beat.key is None else beat.key
        world = self._of.get(beat.id)
        if world is not None and (world.key, world.size) == (key, beat.size):
            return world
        self._remove(beat.id)
        candidates = [w for w in self.all if (w.key, w.size) == (key, beat.size) and not w.over]
        world = next((w for w in reversed(candidates) if _has_room(w, node, beat)), None)
        if world is None:
            world = World(key, beat.size)
            self.all.append(world)
        self._of[beat.id] = world
        return world

    def _remove(self, member: str) -> None:
        world = self._of.pop(member, None)
        if world is not None:
            rank = world.members.pop(member).beat.rank
            world.by_rank[rank] = [
                other for other in world.by_rank.get(rank, ()) if other != member
            ]
            world.pace.forget(member)
            self.pause.forget(member)
            world.changed = True
            if not world.members:
                self.all.remove(world)

    def retire(self, world: World) -> None:
        """Drop a closed world, and ignore its members until their relays drop them too."""
        for name, member in list(world.members.items()):
            if world.killed or not member.lost:  # A lost one may be heard again.
                self._retired.add(name)
            self._remove(name)

    def number(self, world: World) -> int:
        """Return the world's number. Rendezvous are numbered from 0, as they appear."""
        if world.epoch not in world.numbers:
            world.numbers[world.epoch] = self._numbered
            self._numbered += 1
        return world.numbers[world.epoch]


def _differ(one: RankHeartbeat, other: RankHeartbeat) -> bool:
    """Return whether a check could turn out differently. A new member is passed twice."""
    return one is other or _facts(one) != _facts(other)


def _has_room(world: World, node: str, beat: RankHeartbeat) -> bool:
    """Return whether the process fits into the world. If its rank is taken, it is a restart."""
    if world.killed:
        return False
    holders = (world.members.get(other) for other in world.by_rank.get(beat.rank, ()))
    rivals = (member for member in holders if member and member.beat.rank == beat.rank)
    return not any(member.beat.asked or member.node != node for member in rivals)
