"""Remembers the work that this process has submitted, and finds out why some has not started.

An object's id begins with the id of the task that makes it: 8 bytes of its own, and then 16 that
name its actor. Ids are written as hexadecimal.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from time import monotonic

from ..safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    Record = dict[str, Any]  # a `Work` of `model/actors.py`

CREATION = "ff" * 8  # The task that runs an actor's `__init__` has this id.
_NO_ACTOR = "ff" * 12
_ALIVE, _DEAD = 2, 4  # in Ray's `ActorTableData.ActorState`
_GENERATION = 8192  # At least this many submissions are remembered, and at most twice as many.
_MAX_INPUTS, _MAX_DEPTH = 16, 8
_GCS_TIMEOUT_S = 1.0
_MAX_CREATED, _CREATED_S = 256, 3.0  # How many new actors a record names, and for how long.


def name_of(descriptor: Any) -> str:
    """Return `function`, or `Class.method`."""
    function = descriptor.function_name.rpartition("<locals>.")[2]
    return ".".join(filter(None, (descriptor.class_name, function)))[:80]


class Submissions:
    """What the hooks have seen of tasks, actors and placement groups. It holds no object alive."""

    def __init__(self) -> None:
        self._ref_type = module_attribute("ray._raylet", "ObjectRef")
        self._new: dict[bytes, tuple[Any, ...]] = {}
        self._old: dict[bytes, tuple[Any, ...]] = {}
        self.has_any = False
        self.created: deque[Any] = deque(maxlen=_GENERATION)  # Actors that are not alive yet.
        self._alive: deque[tuple[str, float]] = deque(maxlen=_MAX_CREATED)

    def note(
        self, key: bytes, descriptor: Any, args: Sequence[Any], needs: Any = None, place: Any = None
    ) -> None:
        """Remember a task or an actor. `place` is its scheduling strategy, or else its actor."""
        inputs = [arg.binary() for arg in args if type(arg) is self._ref_type]
        self.has_any = True
        self._put(key, (descriptor, inputs[-_MAX_INPUTS:], needs, place))

    def note_group(self, ref: Any, group: Any) -> None:
        """Remember that `ref` becomes ready along with a placement group."""
        self._put(ref.binary(), (group.hex(),))

    def _put(self, key: bytes, entry: tuple[Any, ...]) -> None:
        if len(self._new) >= _GENERATION:
            self._old, self._new = self._new, {}
        self._new[key] = entry

    def _get(self, key: bytes) -> tuple[Any, ...] | None:
        return self._new.get(key) or self._old.get(key)

    def lately_alive(self, core: Any) -> list[str]:
        """Return this process's new actors, so that one which never reports is noticed."""
        now = monotonic()
        for _ in range(min(len(self.created), _MAX_CREATED // 8)):
            actor = self.created.popleft()
            if (state := core.get_local_actor_state(actor)) == _ALIVE:
                self._alive.append((actor.hex(), now))
            elif state != _DEAD:
                self.created.append(actor)
        return [actor for actor, at in self._alive if now - at < _CREATED_S]

    def describe(self, core: Any, refs: Iterable[Any], room: list[int], depth: int = 0) -> Any:
        """Return a record for each unready object's work. `room` counts down how many may come."""
        found: dict[tuple[str, str], Record] = {}
        for ref in refs:
            if room[0] <= 0:
                break
            room[0] -= 1
            record, inputs = self._work(core, ref.binary())
            if inputs and depth < _MAX_DEPTH:
                waiting = unready(core, [self._ref_type(key) for key in inputs])
                record["inputs"] = self.describe(core, waiting, room, depth + 1)
            found[record["id"], record.get("actor", "")] = record
        return list(found.values())

    def _work(self, core: Any, key: bytes) -> tuple[Record, list[bytes]]:
        """Return the record of the work behind an object, and the ids of that work's arguments."""
        if group := self._get(key):
            return group_record(group[0]), []
        record: Record = {"kind": "task", "id": key[:8].hex()}
        if key[8:20].hex() != _NO_ACTOR:
            record["actor"] = key[8:24].hex()
        if (entry := self._get(key[:24])) is None:
            return record, []
        descriptor, inputs, needs, place = entry
        record["name"] = name_of(descriptor)
        if "actor" in record:
            if core.get_local_actor_state(place) == _ALIVE:
                return record, inputs
            record.update(kind="actor", name=descriptor.class_name[:80])
            _, inputs, needs, place = self._get(key[8:24]) or (None, [], None, None)
        record["needs"] = {name: float(n) for name, n in islice((needs or {}).items(), 8) if n}
        if (group := getattr(place, "placement_group", None)) is not None:
            record["group"] = group.id.hex()
        return record, inputs


def is_group(awaited: Any) -> bool:
    return type(awaited).__name__ == "PlacementGroupID"


def group_record(group: str) -> Record:
    return {"kind": "group", "id": group, "group": group, "needs": {}}


def unready(core: Any, refs: Sequence[Any]) -> list[Any]:
    """Return those of the objects that have not been made. This asks no other process."""
    known = core.get_local_object_locations(list(refs))
    return [ref for ref in refs if known.get(ref, {}).get("object_size") is None]


class Cluster:
    """One reading of the cluster's resources, and of the work that is queued for them."""

    def __init__(self, gcs: Any) -> None:
        usage = gcs.get_all_resource_usage(timeout=_GCS_TIMEOUT_S).resource_usage_data
        self._free = [dict(node.resources_available) for node in usage.batch]
        self._total = [dict(node.resources_total) for node in usage.batch]
        self._shapes = [dict(d.shape) for d in usage.resource_load_by_shape.resource_demands]
        self._groups = {
            group.placement_group_id.hex(): [dict(b.unit_resources) for b in group.bundles]
            for group in usage.placement_group_load.placement_group_data
        }

    def explain(self, record: Record) -> None:
        """Add to a record whether such work is queued, and which resources it lacks."""
        group, needs = record.get("group"), record["needs"]
        if bundles := self._groups.get(group):
            names = {name for bundle in bundles for name in bundle}
            needs = {name: sum(bundle.get(name, 0) for bundle in bundles) for name in sorted(names)}
            largest = {name: max(bundle.get(name, 0) for bundle in bundles) for name in needs}
            lacks = self._lacks(needs, "cluster") or self._lacks(largest, "node")
            record.update(needs=needs, lacks=lacks, queued=True, bundles=len(bundles))
        elif group:  # In a group, Ray appends its id to the name of each resource.
            shape = next((s for s in self._shapes if any(group in name for name in s)), {})
            record.update(lacks=self._lacks(shape, "group"), queued=bool(shape))
        elif needs in self._shapes:
            record.update(lacks=self._lacks(needs, "node"), queued=True)
        elif record["kind"] == "actor" and not needs:  # Another process may have created it.
            short = [shape for shape in self._shapes if self._lacks(shape, "node")]
            if len(short) == 1:
                record.update(needs=short[0], lacks=self._lacks(short[0], "node"), queued=True)

    def _lacks(self, needs: dict[str, float], within: str) -> list[Record]:
        combine = sum if within == "cluster" else max
        found = {}
        for name, needed in sorted(needs.items()):
            free = combine([0.0, *(node.get(name, 0.0) for node in self._free)])
            total = combine([0.0, *(node.get(name, 0.0) for node in self._total)])
            if free < needed:
                short = name.partition("_group_")[0][:80]
                found[short] = {"resource": short, "needed": needed, "free": free, "total": total}
        return [{**lack, "within": within} for lack in found.values()][:8]
