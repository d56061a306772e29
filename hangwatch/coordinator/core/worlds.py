"""Sorts the processes that relays report into worlds, and keeps each one's last heartbeat."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from hangwatch.agent.layout import runs
from hangwatch.coordinator.core.audit import Audit
from hangwatch.coordinator.core.pace import Pace
from hangwatch.coordinator.core.trends import Trends
from hangwatch.model import MAX_RANKS, Channel, RankHeartbeat, RankState, Step
from hangwatch.transport import wire

# All of a beat that the wait-for graph or a deadline's length rests on.
_facts = attrgetter("counts", "phase", "dead", "left", "epoch", "broken", "replaceable", "rank")

MAX_WORLDS = 4096
_MAX_SIGNS, _MAX_CHANNELS = 1024, 2**17
_LONGEST_RETRY_S = 120.0  # of TCP on Linux


# When a node's pulses last had each combination of signs, since its last heartbeat.
Signs = dict[tuple[int, int, int], float]


@dataclass(slots=True)
class Member:
    node: str
    beat: RankHeartbeat
    heard_at: float
    signs: Signs
    bit: int = 0  # its own, in the signs
    lost: bool = False  # its node has stopped answering, so it is out of sight
    testament: tuple[RankState, float] | None = None  # how it ended, and when that was told

    def ages_at(self, now: float) -> tuple[float, float | None, float | None]:
        """Since its last progress, call and activity, if nothing more has happened."""
        beat, gone_s, bit = self.beat, now - self.heard_at, self.bit
        progress_s = beat.progress_age_s + gone_s
        call_s = None if beat.call_age_s is None else beat.call_age_s + gone_s
        active_s = None if beat.active_age_s is None else beat.active_age_s + gone_s
        for (progressed, called, worked), at in self.signs.items():
            age_s = now - at
            if progressed & bit and age_s < progress_s:
                progress_s = age_s
            if called & bit and (call_s is None or age_s < call_s):
                call_s = age_s
            if worked & bit and (active_s is None or age_s < active_s):
                active_s = age_s
        return progress_s, call_s, active_s

    def beat_at(self, now: float, beat: RankHeartbeat | None = None) -> RankHeartbeat:
        """The last heartbeat, or the given one, with the present ages."""
        progress_s, call_s, active_s = self.ages_at(now)
        return replace(
            beat or self.beat, progress_age_s=progress_s, call_age_s=call_s, active_age_s=active_s
        )


@dataclass(eq=False)
class World:
    """The ranks of one launch. Each default group that they make gets a number of its own."""

    key: str
    size: int
    members: dict[str, Member] = field(default_factory=dict)
    pace: Pace = field(default_factory=Pace)
    audit: Audit = field(default_factory=Audit)
    trends: Trends = field(default_factory=Trends)
    by_rank: dict[int, list[str]] = field(default_factory=dict)  # members that have had it
    hosts: dict[int, str] = field(default_factory=dict)  # by rank; it outlasts the members
    layout: dict[str, list[tuple[int, int, int]]] | None = None  # the same by host, once made
    epoch: int = 1
    changed: bool = True  # since it was last looked at
    numbers: dict[int, int] = field(default_factory=dict)  # by epoch
    beside_others: bool = False  # has run at the same time as a world that is a real job
    interrupted: bool = False  # Slurm has told its step to stop
    healing_until: float = 0.0  # A lost node is back, and the job's own connections lag behind.

    def seats(self, among: Iterable[Member] | None = None) -> dict[int, Member]:
        """One process a rank. Under a shell, several may carry the same RANK."""
        members = self.members.values() if among is None else among
        present = [m for m in members if not (m.beat.replaceable or m.lost)]
        seats = {member.beat.rank: member for member in present}
        if len(seats) < len(present):
            present.sort(key=lambda member: (member.beat.asked is not None, not member.beat.dead))
            seats = {member.beat.rank: member for member in present}
        return seats

    def ranks_by_host(self) -> dict[str, list[tuple[int, int, int]]]:
        if self.layout is None:
            homes: dict[str, list[int]] = {}
            for rank, host in self.hosts.items():
                homes.setdefault(host, []).append(rank)
            self.layout = {host: runs(ranks) for host, ranks in homes.items()}
        return self.layout

    def by_node(self) -> dict[str, list[str]]:
        ids: dict[str, list[str]] = {}
        for name, member in self.members.items():
            ids.setdefault(member.node, []).append(name)
        return ids

    def lost_members(self) -> list[Member]:
        return [member for member in self.members.values() if member.lost]

    def beats(self, now: float) -> dict[int, RankHeartbeat]:
        return {rank: member.beat_at(now) for rank, member in self.seats().items()}

    def _any(self, test: Callable[[RankHeartbeat], object]) -> bool:
        return any(test(member.beat) for member in self.members.values())

    @property
    def joined(self) -> bool:
        return self._any(lambda beat: beat.asked)

    @property
    def stepped(self) -> bool:
        return self._any(lambda beat: beat.step)

    @property
    def alive(self) -> bool:
        return any(not (member.beat.dead or member.lost) for member in self.members.values())

    @property
    def over(self) -> bool:
        """All are dead, and it is not just that the first rank left before the second began."""
        if self.alive or self._any(lambda beat: beat.replaceable):
            return False
        if self.joined or self.lost_members() or self._any(lambda beat: beat.failed):
            return True
        return len(self.seats()) >= self.size


class Worlds:
    def __init__(self) -> None:
        self.all: list[World] = []
        self.furthest_step = 0
        self.stepped_keys: set[str] = set()
        self._of: dict[str, World] = {}
        self._by_node: dict[str, set[str]] = {}
        self._retired: set[str] = set()
        self._channels: dict[Channel, Channel] = {}
        self._signs: dict[str, Signs] = {}
        self._numbered = 0

    def hear(
        self, node: str, beats: Iterable[RankHeartbeat], now: float, clock_s: float | None = None
    ) -> None:
        """These are all of the node's ranks, so any other is none any more.

        Their pace is learned only if the node's own clock is given: heartbeats may be held up.
        """
        heard = set()
        signs = self._signs.setdefault(node, {})
        signs.clear()
        # Known processes first: a world must be seen to be over before its successor arrives.
        for index, beat in sorted(enumerate(beats), key=lambda item: item[1].id not in self._of):
            heard.add(beat.id)
            if beat.id not in self._retired and (beat.id in self._of or self._may_admit()):
                world = self._place(node, beat)
                self._share_channels(beat)
                member = world.members.get(beat.id)
                if member is None or member.beat.rank != beat.rank:
                    world.by_rank.setdefault(beat.rank, []).append(beat.id)
                    world.hosts[beat.rank], world.layout = beat.host, None
                if member is None:
                    member = world.members[beat.id] = Member(node, beat, now, signs)
                world.changed = world.changed or _differ(member.beat, beat) or member.lost
                member.beat, member.heard_at, member.lost = beat, now, False
                member.bit, world.epoch = wire.rank_bit(index), max(world.epoch, beat.epoch)
                if beat.gpu is not None and beat.gpu[1] is not None:
                    world.trends.course.note_gpu(beat.gpu[1])
                if clock_s is not None:
                    world.pace.note(beat, clock_s)
                world.audit.note(beat)
                self.furthest_step = max(self.furthest_step, beat.step)
                if beat.step:
                    self.stepped_keys.add(world.key)
        for gone in self._by_node.get(node, set()) - heard:
            self._retired.discard(gone)
            self._remove(gone)
        self._by_node[node] = heard

    def _share_channels(self, beat: RankHeartbeat) -> None:
        """Each rank's own copies would be most of a large job's memory."""
        if len(self._channels) > _MAX_CHANNELS:
            self._channels.clear()
        for count in beat.counts:
            count.channel = self._channels.setdefault(count.channel, count.channel)

    def _may_admit(self) -> bool:
        return len(self._of) < MAX_RANKS and len(self.all) < MAX_WORLDS

    def hear_pulse(self, pulse: wire.Keepalive, now: float) -> None:
        signs = self._signs[pulse.node]
        if len(signs) >= _MAX_SIGNS:
            signs.clear()
            signs[-1, -1, -1] = now  # As if all had moved, which raises no alarm.
        signs[pulse.moved] = now

    def hear_steps(
        self, steps: dict[str, list[Step]], clock_offset_s: float, every: bool, now: float
    ) -> None:
        """`every`: the node leaves no step out."""
        for one, made in steps.items():
            if world := self._of.get(one):
                world.trends.note(world.members[one].beat.rank, made, clock_offset_s, every, now)

    def _members(self, ids: Iterable[str]) -> list[Member]:
        return [self._of[one].members[one] for one in ids if one in self._of]

    def refresh(self, beats: list[RankHeartbeat], read_at: float) -> None:
        """Stacks take a while, so a heartbeat may have overtaken the beats that come with them."""
        for beat in beats:
            for member in self._members([beat.id]):
                if member.heard_at <= read_at and member.beat.key == beat.key:
                    self._of[beat.id].changed |= _differ(member.beat, beat)
                    member.beat, member.heard_at = beat, read_at

    def keep_testaments(self, states: list[RankState], now: float) -> None:
        for state in states:
            for member in self._members([state.beat.id]):
                member.testament = (state, now)

    def on_node(self, node: str) -> list[Member]:
        return self._members(self._by_node.get(node, ()))

    def living_on(self, nodes: Iterable[str]) -> set[World]:
        members = (member for node in nodes for member in self.on_node(node))
        return {self._of[m.beat.id] for m in members if not (m.lost or m.beat.dead)}

    def of_node(self, node: str) -> set[World]:
        return {self._of[one] for one in self._by_node.get(node, ()) if one in self._of}

    def lose(self, node: str) -> bool:
        """Nothing more comes from the node. Returns whether that leaves a world half seen."""
        for member in self.on_node(node):
            self._of[member.beat.id].changed = True
            if member.beat.dead or member.beat.left:
                member.beat = replace(member.beat, dead=True, replaceable=False)
            else:
                member.lost = True
        return any(m.lost and self._of[m.beat.id].alive for m in self.on_node(node))

    def regain(self, node: str, silent_s: float, now: float) -> bool:
        """Returns whether the node has ranks. TCP waits up to twice as long again to retry."""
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
            world.changed = True
            if not world.members:
                self.all.remove(world)

    def retire(self, world: World) -> None:
        for name, member in list(world.members.items()):
            if not member.lost:  # It may be heard again.
                self._retired.add(name)
            self._remove(name)

    def number(self, world: World) -> int:
        """Counts rendezvous in the order of their appearance, from 0."""
        if world.epoch not in world.numbers:
            world.numbers[world.epoch] = self._numbered
            self._numbered += 1
        return world.numbers[world.epoch]


def _differ(one: RankHeartbeat, other: RankHeartbeat) -> bool:
    """A new member is compared with itself."""
    return one is other or _facts(one) != _facts(other)


def _has_room(world: World, node: str, beat: RankHeartbeat) -> bool:
    """A second process in the seat of one that has joined begins a new world: a restart."""
    seated = (world.members.get(other) for other in world.by_rank.get(beat.rank, ()))
    rivals = (member for member in seated if member and member.beat.rank == beat.rank)
    return not any(member.beat.asked or member.node != node for member in rivals)
