"""The page's tree of stacks, in which frames that several ranks share are shown once."""

from dataclasses import dataclass, field
from itertools import groupby

from hangwatch.diagnosis import stacks
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Frame, Incident, Snapshot, Stack, StackGroup
from hangwatch.model.stacks import library_frames
from hangwatch.report.page.markup import clip
from hangwatch.report.page.roles import RankRoles, Role, listed
from hangwatch.report.wording.stacks import describe_stacks
from hangwatch.runtime import words
from hangwatch.runtime.words import count

_MAX_STACKS = 48  # in each tree
_MAX_CHARS = 160_000  # in each tree
_MARKUP_CHARS = 40  # the HTML around one frame, roughly
_OUTER, _INNER = 24, 56  # how many frames are kept at each end of a very deep stack
_MAX_DEPTH = 6
_MAX_UNFOLDED = 2  # more library frames in a row than this are collapsed

StackLine = Frame | int  # a frame, or the number of frames that are left out there
_Remainder = tuple[
    StackGroup, tuple[StackLine, ...]
]  # a stack, and its lines that are not yet in the tree


@dataclass
class FrameRun:
    """Consecutive frames of user code or of libraries. With a summary, they are collapsed."""

    lines: list[StackLine]
    summary: str = ""


@dataclass
class StackBranch:
    """The frames that some stacks share, and the branches into which they then split."""

    who: str
    role: Role
    state: str
    runs: list[FrameRun]
    place: Frame | None = None  # the frame to mark as a suspect's place
    branches: list["StackBranch"] = field(default_factory=list)


@dataclass
class StackTree:
    """A tree of stacks, with how many stacks there are and how many did not fit."""

    branches: list[StackBranch]
    total: int
    left_out: int


@dataclass
class StackTrees:
    """The stacks that matter to the verdict, and the others, which the page collapses."""

    notable: StackTree
    others: StackTree  # threads and child processes that the verdict does not involve


def merge(
    incident: Incident | None, snapshot: Snapshot | None, graph: Graph, roles: RankRoles
) -> StackTrees | None:
    """Return the incident's stacks as trees, or the snapshot's if there is no incident."""
    groups = incident.stacks if incident else []
    if incident is None and snapshot is not None and snapshot.coverage.stacks:
        groups = describe_stacks(stacks.merge(snapshot, graph.of.keys(), ()))
    if not groups:
        return None
    places = {(s.file, s.line) for s in (incident.suspects if incident else ())}
    builder = _TreeBuilder(roles, places)
    return StackTrees(
        builder.tree([group for group in groups if group.notable]),
        builder.tree([group for group in groups if not group.notable]),
    )


def _shortened(stack: Stack) -> tuple[StackLine, ...]:
    """Cut the middle out of a very deep stack, but keep the innermost frame of user code."""
    if len(stack) <= _OUTER + _INNER:
        return stack
    user = max((index for index, frame in enumerate(stack) if frame.user), default=0)
    lines: list[StackLine] = []
    last = -1
    for index in sorted({*range(_OUTER), user, *range(len(stack) - _INNER, len(stack))}):
        lines += [index - last - 1, stack[index]] if index > last + 1 else [stack[index]]
        last = index
    return tuple(lines)


def _cost(line: StackLine) -> int:
    """Estimate how many characters a line adds to the page."""
    texts = () if isinstance(line, int) else (line.file, line.file, line.function, line.code or "")
    return _MARKUP_CHARS + sum(len(clip(text)) for text in texts)


def _runs(lines: tuple[StackLine, ...]) -> list[FrameRun]:
    """Split lines into runs of user code and runs of library code."""
    runs = []
    for library, found in groupby(lines, lambda line: isinstance(line, int) or not line.user):
        run = FrameRun(list(found))
        frames = tuple(line for line in run.lines if isinstance(line, Frame))
        if library and len(frames) > _MAX_UNFOLDED:
            calls = library_frames(frames) or frames
            ends = dict.fromkeys(clip(frame.function, 60) for frame in (calls[0], calls[-1]))
            run.summary = " … ".join(ends)
        runs.append(run)
    return runs


class _TreeBuilder:
    """Merges stacks into a tree. `places` are the suspects' files and lines."""

    def __init__(self, roles: RankRoles, places: set[tuple[str | None, int | None]]) -> None:
        self._roles, self._places = roles, places

    def tree(self, groups: list[StackGroup]) -> StackTree:
        """Merge as many stacks as fit. An incident lists the suspects' first, so those are kept."""
        remainders: list[_Remainder] = []
        left = _MAX_CHARS
        for group in groups[:_MAX_STACKS]:
            lines = _shortened(group.stack)
            left -= sum(map(_cost, lines))
            if left < 0:
                break
            remainders.append((group, lines))
        return StackTree(self._split(remainders, 0), len(groups), len(groups) - len(remainders))

    def _split(self, remainders: list[_Remainder], depth: int) -> list[StackBranch]:
        """Return a branch for each group of stacks that continue with the same frame."""
        alike: dict[object, list[_Remainder]] = {}
        for index, (group, lines) in enumerate(remainders):
            joins = lines and depth < _MAX_DEPTH
            alike.setdefault((group.main, lines[0]) if joins else index, []).append((group, lines))
        return [self._branch(same, depth) for same in alike.values()]

    def _branch(self, remainders: list[_Remainder], depth: int) -> StackBranch:
        group, lines = remainders[0]
        if len(remainders) == 1:
            return self._leaf(group, lines)
        # A stack's last line of user code is never shared, because a reader looks for it by rank.
        limit = min(_last_user(lines) for _, lines in remainders)
        shared = 0
        while shared < limit and all(other[shared] == lines[shared] for _, other in remainders):
            shared += 1
        rest = [(group, lines[shared:]) for group, lines in remainders]
        below = self._split(rest, depth + 1 if shared else _MAX_DEPTH)
        return StackBranch(
            self._shared_label(remainders), "other", "", _runs(lines[:shared]), branches=below
        )

    def _shared_label(self, remainders: list[_Remainder]) -> str:
        """Name the ranks that share a branch, or count its stacks if that would mislead."""
        ranks: set[int] = set()
        for group, _ in remainders:
            shown, more = listed(group.ranks)
            if more or not (shown and group.main):
                return f"shared by {count(len(remainders), 'stack')}"
            ranks |= shown
        return words.ranks(ranks)

    def _leaf(self, group: StackGroup, lines: tuple[StackLine, ...]) -> StackBranch:
        label = listed(group.ranks)
        role = self._roles.of_label(label) if group.notable else "other"
        role = role if group.main or role == "suspect" else "other"
        branch = StackBranch(group.who, role, group.state, _runs(lines))
        suspects = label.ranks & self._roles.suspects if group.notable else set()
        if suspects:
            frames = (line for line in reversed(lines) if isinstance(line, Frame) and line.user)
            branch.place = next((f for f in frames if (f.file, f.line) in self._places), None)
        if suspects and role != "suspect":
            among = words.ranks(suspects, "is a suspect", "are suspects")
            branch.state = "; ".join(filter(None, (group.state, among)))
        return branch


def _last_user(lines: tuple[StackLine, ...]) -> int:
    """Return the index of the innermost frame of user code, or the length if there is none."""
    users = (i for i, line in enumerate(lines) if isinstance(line, Frame) and line.user)
    return max(users, default=len(lines))
