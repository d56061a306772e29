"""Compares successive readings of the ranks' sockets, to find the connections that are in trouble.

A path is all that goes from one local address to one remote address. Nothing here does any I/O.
"""

from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.model.connections import Pace, Trouble, TroubledPath
from hangwatch.probes.tcp import CONNECTING, Health

_STUCK_S = 1.5
_RETRIES = 3  # TCP has then had no answer for at least 1.4 s.
_REMEMBERED_S = 20.0  # A rank that gives up closes its socket, or tries again with a new one.
_MAX_PATHS = 64

_WORSE = 4  # A path is slow if its rate is this many times lower than before.
_DELAYED_ACK_S = 0.05  # A peer that has nothing to say takes up to this long to acknowledge.
_TICK_S = 0.001  # The kernel counts busy time in ticks, which are at least this long.
_LEAST_BUSY = 0.1
_LEAST_SLOW_S = 1.5  # of busy time, unless several readings are slow
_RECENT_READINGS, _USUAL_READINGS = 8, 32

Ends = tuple[str, str]


class _Seen(NamedTuple):
    health: Health
    sent_at: float  # when its queue was last seen empty or moving
    read_at: float  # the same for the bytes that it has received


class _Interval(NamedTuple):
    """What the busiest connection of a path did between two readings."""

    began_at: float
    busy_s: float
    pace: Pace
    rank: int
    health: Health


class PathWatch:
    """Follows the connections of a node's ranks to other nodes."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._read_at = 0.0
        self._paces: dict[Ends, _PaceWatch] = {}
        # Each with the time at which it was last seen, and the sockets that had it.
        self._stuck: dict[tuple[Trouble, Ends], tuple[TroubledPath, float, set[int]]] = {}

    def note(self, sockets: Mapping[int, tuple[int, Health]], now: float) -> None:
        """Take a reading. It has the rank and the health of each socket, by its inode."""
        known, self._seen = self._seen, {}
        busiest: dict[Ends, _Interval] = {}
        working: set[Ends] = set()
        for inode, (rank, new) in sockets.items():
            old = known.get(inode)
            if new.state != CONNECTING and (old is None or new.sent > old.health.sent):
                working.add(_ends(new))
            self._seen[inode] = _advanced(old, new, now)
            if old and (new.sent > old.health.sent or new.busy_s > old.health.busy_s + _TICK_S):
                interval, ends = _interval(old.health, new, rank, self._read_at), _ends(new)
                if ends not in busiest or interval.busy_s > busiest[ends].busy_s:
                    busiest[ends] = interval
        in_use = {_ends(health) for _, health in sockets.values()}
        self._paces = {ends: watch for ends, watch in self._paces.items() if ends in in_use}
        for ends, interval in busiest.items():
            self._paces.setdefault(ends, _PaceWatch()).note(interval, now)
        self._note_stuck(sockets, working, now)
        self._read_at = now

    def troubled(self, now: float) -> tuple[TroubledPath, ...]:
        """Return the paths that are in trouble, the most telling ones first."""
        found = [replace(p, age_s=p.age_s + now - at) for p, at, _ in self._stuck.values()]
        found += filter(None, (watch.slow_path(now) for watch in self._paces.values()))
        found.sort(key=lambda path: (path.trouble in ("closed", "unread"), -path.age_s))
        return tuple(found[:_MAX_PATHS])

    def _note_stuck(
        self, sockets: Mapping[int, tuple[int, Health]], working: set[Ends], now: float
    ) -> None:
        """Find the bytes that stand still. A closed socket counts until its path works again."""
        stuck: dict[tuple[Trouble, Ends], dict[int, TroubledPath]] = {}
        for inode, (rank, health) in sockets.items():
            for path in _troubles(rank, self._seen[inode], now):
                stuck.setdefault((path.trouble, _ends(health)), {})[inode] = path
        earlier = {
            key: (path, at, inodes)
            for key, (path, at, inodes) in self._stuck.items()
            if now - at < _REMEMBERED_S and inodes.isdisjoint(sockets)
            if path.trouble in ("unanswered", "connecting") and key[1] not in working
        }
        for key, paths in stuck.items():
            merged = replace(
                max(paths.values(), key=lambda path: path.age_s),
                ranks=tuple(sorted({path.ranks[0] for path in paths.values()})),
                waiting=sum(path.waiting for path in paths.values()),
            )
            last = self._stuck.get(key)
            if last and key[1] not in working:
                merged = replace(merged, age_s=max(merged.age_s, last[0].age_s + now - last[1]))
            earlier[key] = (merged, now, set(paths))
        self._stuck = earlier


def _ends(health: Health) -> Ends:
    return health.local, health.remote


def _advanced(old: _Seen | None, new: Health, now: float) -> _Seen:
    if old is None:
        return _Seen(new, now, now)
    sends = not (old.health.queued and new.queued) or new.sent != old.health.sent
    reads = not (old.health.unread and new.unread) or new.received != old.health.received
    return _Seen(new, now if sends else old.sent_at, now if reads else old.read_at)


def _troubles(rank: int, seen: _Seen, now: float) -> list[TroubledPath]:
    health, found = seen.health, []

    def add(trouble: Trouble, since: float, waiting: int) -> None:
        ends = (health.local, health.remote, health.remote_port)
        found.append(TroubledPath(trouble, (rank,), *ends, now - since, waiting, health.retries))

    if health.state == CONNECTING:
        if health.retries or now - seen.sent_at >= _STUCK_S:
            add("connecting", seen.sent_at, 0)
    elif health.queued and (health.retries >= _RETRIES or now - seen.sent_at >= _STUCK_S):
        add("closed" if health.window_closed else "unanswered", seen.sent_at, health.queued)
    if now - seen.read_at >= _STUCK_S:
        add("unread", seen.read_at, health.unread)
    return found


def _interval(old: Health, new: Health, rank: int, began_at: float) -> _Interval:
    busy_s = max(new.busy_s - old.busy_s, _TICK_S)
    return _Interval(began_at, busy_s, Pace((new.sent - old.sent) / busy_s, new.rtt_s), rank, new)


class _PaceWatch:
    """Learns the usual pace of one path, and notices when the path falls far below it."""

    def __init__(self) -> None:
        self._usual: deque[Pace] = deque(maxlen=_USUAL_READINGS)
        self._slow: deque[_Interval] = deque(maxlen=_RECENT_READINGS)
        self._slow_since = self._busy_s = 0.0

    def note(self, interval: _Interval, now: float) -> None:
        if not self._usual or _WORSE * interval.pace.rate >= self._before().rate:
            self._usual.append(interval.pace)
            self._slow.clear()
        elif interval.busy_s >= _LEAST_BUSY * (now - interval.began_at):
            if not self._slow:
                self._slow_since, self._busy_s = interval.began_at, 0.0
            self._slow.append(interval)
            self._busy_s += interval.busy_s
        elif self._slow and interval.pace.rate >= _WORSE * self._slow_rate():
            self._slow.clear()  # It works again, though too little is sent to reach its usual rate.
        elif self._slow:  # The path is hardly used, so what is known of it grows stale.
            self._slow.popleft()

    def slow_path(self, now: float) -> TroubledPath | None:
        slow = self._slow
        if not slow or (len(slow) == 1 and self._busy_s < _LEAST_SLOW_S):
            return None
        pace = Pace(self._slow_rate(), median(one.pace.rtt_s for one in slow))
        before = self._before()
        longer_s = pace.rtt_s - _WORSE * before.rtt_s
        backlogs = sum(one.health.backlog for one in slow)
        # A full link has a queue, which lengthens the round trip. One that loses packets may not.
        congested = backlogs > (0 if longer_s > 0 else len(slow) / 2) or longer_s > _DELAYED_ACK_S
        age_s, last = now - self._slow_since, slow[-1].health
        return TroubledPath(
            "slow",
            tuple(sorted({interval.rank for interval in slow})),
            *(last.local, last.remote, last.remote_port),
            age_s,
            last.queued,
            busy=min(1.0, self._busy_s / age_s),
            congested=congested,
            before=before,
            now=pace,
        )

    def _slow_rate(self) -> float:
        later = list(self._slow)[1:] or self._slow  # The first may have begun at full speed.
        return sum(one.pace.rate * one.busy_s for one in later) / sum(one.busy_s for one in later)

    def _before(self) -> Pace:
        """Return a good one of the usual paces, since small messages never reach the full rate."""
        rates = sorted(pace.rate for pace in self._usual)
        return Pace(rates[len(rates) * 3 // 4], median(pace.rtt_s for pace in self._usual))
