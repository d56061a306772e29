"""The stacks of all ranks as one tree: frames that they share are shown once."""

from dataclasses import dataclass, field
from itertools import groupby

from hangwatch.diagnosis import stacks
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Frame, Incident, Snapshot, Stack, StackGroup
from hangwatch.model.stacks import library_frames
from hangwatch.report.page.markup import clip, count
from hangwatch.report.page.roles import Role, Roles, listed
from hangwatch.report.wording.stacks import describe_stacks
from hangwatch.runtime import words

_MAX_STACKS = 48  # of each tree
_MAX_CHARS = 160_000  # likewise
_MARKUP_CHARS = 40  # what a frame costs beside its text
_OUTER, _INNER = 24, 56  # the frames that are kept of a deeper stack
_MAX_DEPTH = 6
_MAX_UNFOLDED = 2

Line = Frame | int  # or how many frames are left out
Path = tuple[StackGroup, tuple[Line, ...]]


@dataclass
class Run:
    """Frames in a row. A library's are folded under a summary."""

    lines: list[Line]
    summary: str = ""


@dataclass
class Branch:
    who: str
    role: Role
    state: str
    runs: list[Run]
    place: Frame | None = None  # a suspect's
    branches: list["Branch"] = field(default_factory=list)


@dataclass
class Tree:
    branches: list[Branch]
    total: int
    left_out: int


@dataclass
class Stacks:
    notable: Tree
    others: Tree  # threads and children that play no part


def merge(
    incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: Roles
) -> Stacks | None:
    groups = incident.stacks if incident else []
    if incident is None and snapshot is not None and snapshot.coverage.stacks:
        groups = describe_stacks(stacks.merge(snapshot, graph.of.keys(), ()))
    if not groups:
        return None
    places = {(s.file, s.line) for s in (incident.suspects if incident else ())}
    grower = _Grower(roles, places)
    return Stacks(
        grower.tree([group for group in groups if group.notable]),
        grower.tree([group for group in groups if not group.notable]),
    )


def _shortened(stack: Stack) -> tuple[Line, ...]:
    """The user's innermost frame is kept, however deep the library's go beneath it."""
    if len(stack) <= _OUTER + _INNER:
        return stack
    user = max((index for index, frame in enumerate(stack) if frame.user), default=0)
    lines: list[Line] = []
    last = -1
    for index in sorted({*range(_OUTER), user, *range(len(stack) - _INNER, len(stack))}):
        lines += [index - last - 1, stack[index]] if index > last + 1 else [stack[index]]
        last = index
    return tuple(lines)


def _cost(line: Line) -> int:
    texts = () if isinstance(line, int) else (line.file, line.file, line.function, line.code or "")
    return _MARKUP_CHARS + sum(len(clip(text)) for text in texts)


def _runs(lines: tuple[Line, ...]) -> list[Run]:
    runs = []
    for library, found in groupby(lines, lambda line: isinstance(line, int) or not line.user):
        run = Run(list(found))
        frames = tuple(line for line in run.lines if isinstance(line, Frame))
        if library and len(frames) > _MAX_UNFOLDED:
            told = library_frames(frames) or frames
            ends = dict.fromkeys(clip(frame.function, 60) for frame in (told[0], told[-1]))
            run.summary = " … ".join(ends)
        runs.append(run)
    return runs


class _Grower:
    def __init__(self, roles: Roles, places: set[tuple[str | None, int | None]]) -> None:
        self._roles, self._places = roles, places

    def tree(self, groups: list[StackGroup]) -> Tree:
        """The suspects' stacks come first in an incident, so it is others that are left out."""
        paths: list[Path] = []
        left = _MAX_CHARS
        for group in groups[:_MAX_STACKS]:
            lines = _shortened(group.stack)
            left -= sum(map(_cost, lines))
            if left < 0:
                break
            paths.append((group, lines))
        return Tree(self._split(paths, 0), len(groups), len(groups) - len(paths))

    def _split(self, paths: list[Path], depth: int) -> list[Branch]:
        alike: dict[object, list[Path]] = {}
        for index, (group, lines) in enumerate(paths):
            joins = lines and depth < _MAX_DEPTH
            alike.setdefault((group.main, lines[0]) if joins else index, []).append((group, lines))
        return [self._branch(same, depth) for same in alike.values()]

    def _branch(self, paths: list[Path], depth: int) -> Branch:
        group, lines = paths[0]
        if len(paths) == 1:
            return self._leaf(group, lines)
        # Each keeps its own last line of the user's code, which is what a reader looks for.
        limit = min(_last_user(lines) for _, lines in paths)
        shared = 0
        while shared < limit and all(other[shared] == lines[shared] for _, other in paths):
            shared += 1
        rest = [(group, lines[shared:]) for group, lines in paths]
        below = self._split(rest, depth + 1 if shared else _MAX_DEPTH)
        return Branch(self._together(paths), "other", "", _runs(lines[:shared]), branches=below)

    def _together(self, paths: list[Path]) -> str:
        ranks: set[int] = set()
        for group, _ in paths:
            shown, more = listed(group.ranks)
            if more or not (shown and group.main):
                return f"shared by {count(len(paths), 'stack')}"
            ranks |= shown
        return words.ranks(ranks)

    def _leaf(self, group: StackGroup, lines: tuple[Line, ...]) -> Branch:
        label = listed(group.ranks)
        role = self._roles.of_label(label) if group.notable else "other"
        role = role if group.main or role == "suspect" else "other"
        branch = Branch(group.who, role, group.state, _runs(lines))
        suspects = label.ranks & self._roles.suspects if group.notable else set()
        if suspects:
            frames = (line for line in reversed(lines) if isinstance(line, Frame) and line.user)
            branch.place = next((f for f in frames if (f.file, f.line) in self._places), None)
        if suspects and role != "suspect":
            among = words.ranks(suspects, "is a suspect", "are suspects")
            branch.state = "; ".join(filter(None, (group.state, among)))
        return branch


def _last_user(lines: tuple[Line, ...]) -> int:
    users = (i for i, line in enumerate(lines) if isinstance(line, Frame) and line.user)
    return max(users, default=len(lines))
