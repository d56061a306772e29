"""The page's section on step time: its plots, a slow rank's profile, and the GPU readings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from hangwatch.diagnosis.gpus import by_rank
from hangwatch.model import Frame, Gpu, Incident, Snapshot
from hangwatch.model.record import MAX_POINTS, Point, Record
from hangwatch.report.page.roles import RankRoles, Role

# The plots' sizes in SVG units. The template leaves room around them for the axes.
WIDTH, HEIGHT, GPU_HEIGHT = 940, 220, 100
_MAX_LINES = 6
_MAX_GPUS = 8

AxisTick = tuple[float, str]  # a position on an axis, and its label


@dataclass
class StepPlot:
    """The plots of step time and of GPU use, which share their horizontal axis."""

    points: list[Point]
    thinned: bool  # the record has more points than are drawn
    restarts: bool  # the step numbers go back somewhere, so the points are evenly spaced
    steps: list[AxisTick]  # the horizontal axis
    events: list[AxisTick]  # the start of a slowdown, and the incident
    times: list[AxisTick]  # the vertical axis
    areas: dict[str, str]  # an SVG path for each part of a step
    cut: list[float]  # the positions of steps that are too long for the plot
    waiting_known: int  # how many points have a time spent waiting for other ranks
    gpu_line: str
    gpu_area: str
    gpu_gaps: list[tuple[float, float]]  # the start and the width of each span with no reading
    width: int = WIDTH
    height: int = HEIGHT
    gpu_height: int = GPU_HEIGHT


@dataclass
class LineCost:
    """The time per step that a rank spends at one line, before a slowdown and during it."""

    frame: Frame
    before_s: float | None
    now_s: float


@dataclass
class StepProfile:
    """The lines at which one rank spends most of its step."""

    rank: int
    costs: list[LineCost]
    longest_s: float


@dataclass
class GpuTable:
    """The GPU readings that the page lists, each with its rank, and how many more there are."""

    shown: list[tuple[int, Role, Gpu]]
    left_out: int


def plot(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None
) -> StepPlot | None:
    """Return the plots for the record's steps, or None if no step was timed."""
    valid = [
        Point(p.step, p.length_s, _known(p.data_s) or 0.0, _known(p.waiting_s), _known(p.gpu))
        for p in (record.points if record else ())
        if _known(p.length_s) is not None
    ]
    if not valid:
        return None
    points = valid[:: -math.ceil(len(valid) / MAX_POINTS)][::-1]
    numbers = [point.step for point in points]
    restarts = any(a >= b for a, b in pairwise(numbers))
    ends = list(range(1, len(points) + 1)) if restarts else numbers
    # A point is the average of the steps since the previous point, so it is drawn as a flat line.
    start = min(max(0, 2 * ends[0] - ends[1]), ends[0] - 1) if ends[1:] else ends[0] - 1

    def x(step: float) -> float:
        return round(WIDTH * (step - start) / (ends[-1] - start), 1)

    spans = list(pairwise(map(x, (start, *ends))))
    if restarts:
        every = math.ceil(len(points) / 8)
        steps = [(x(end), f"{n:,}") for end, n in zip(ends[::every], numbers[::every], strict=True)]
    else:
        every = max(1, round(_round_up((ends[-1] - start) / 8)))
        steps = [(x(n), f"{n:,}") for n in range(-(-start // every) * every, ends[-1] + 1, every)]
    since = snapshot.trend.since if snapshot and snapshot.trend else None
    moments = ((since, "slower from"), (incident.step if incident else None, "incident at"))
    events = [
        (x(step), f"{what} step {step:,}")
        for step, what in moments
        if step is not None and not restarts and start <= step <= ends[-1]
    ]
    top_s, times = _time_axis([point.length_s for point in points])
    line, area, gaps = _gpu_paths(points, spans)
    return StepPlot(
        points,
        thinned=len(points) < len(valid),
        restarts=restarts,
        steps=steps,
        events=events,
        times=times,
        areas=_areas(points, spans, top_s),
        cut=[(a + b) / 2 for p, (a, b) in zip(points, spans, strict=True) if p.length_s > top_s],
        waiting_known=sum(point.waiting_s is not None for point in points),
        gpu_line=line,
        gpu_area=area,
        gpu_gaps=gaps,
    )


def _known(value: float | None) -> float | None:
    """Return the value if it is plausible. A damaged record can hold NaN or a negative number."""
    return value if value is not None and 0 <= value < 1e9 else None


def _round_up(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def _time_axis(lengths: list[float]) -> tuple[float, list[AxisTick]]:
    """Return the time at the top of the plot, and the ticks of its vertical axis.

    Rare long steps, such as a first step that compiles, are ignored. They would flatten the rest.
    """
    usual = sorted(lengths)[int(0.95 * (len(lengths) - 1))]
    highest = max(1e-4, *(s for s in lengths if s <= 3 * max(usual, lengths[-1])))
    every = _round_up(highest / 5)
    lines = math.floor(highest / every + 0.1) + 1
    scale, unit = (1000, "ms") if every * lines < 1 else (1, "s")
    ticks = [
        (round(HEIGHT * (1 - n / lines), 1), f"{n * every * scale:g} {unit}")
        for n in range(lines + 1)
    ]
    return every * lines, ticks


def _levels(spans: Sequence[tuple[float, float]], heights: Sequence[float]) -> str:
    """Return an SVG path that runs flat across each span, at that span's height."""
    return "".join(f"V{y:.1f}H{end}" for (_, end), y in zip(spans, heights, strict=True))


def _areas(points: list[Point], spans: list[tuple[float, float]], top_s: float) -> dict[str, str]:
    """Return an SVG area for each part of a step, stacked.

    Every area reaches down to the axis, so the tallest comes first and the next covers part of it.
    """
    rest = [max(0.0, p.length_s - p.data_s - (p.waiting_s or 0.0)) for p in points]
    data = [min(p.length_s, below + p.data_s) for p, below in zip(points, rest, strict=True)]
    tops = {"waiting": [point.length_s for point in points], "data": data, "rest": rest}
    heights = {part: [HEIGHT * (1 - min(1, s / top_s)) for s in tops[part]] for part in tops}
    return {part: f"M0 {HEIGHT}{_levels(spans, ys)}V{HEIGHT}Z" for part, ys in heights.items()}


def _gpu_paths(
    points: list[Point], spans: list[tuple[float, float]]
) -> tuple[str, str, list[tuple[float, float]]]:
    """Return the line of GPU use, the area under it, and the gaps that have no reading."""
    line, area, gaps = "", "", []
    for unknown, found in groupby(zip(points, spans, strict=True), lambda p: p[0].gpu is None):
        run = list(found)
        left, right = run[0][1][0], run[-1][1][1]
        if unknown:
            gaps.append((left, round(right - left, 1)))
            continue
        heights = [GPU_HEIGHT * (1 - min(100, point.gpu or 0) / 100) for point, _ in run]
        levels = _levels([span for _, span in run], heights)
        line += f"M{left} {heights[0]:.1f}{levels}"
        area += f"M{left} {GPU_HEIGHT}{levels}V{GPU_HEIGHT}Z"
    return line, area, gaps


def profile(snapshot: Snapshot | None, roles: RankRoles) -> StepProfile | None:
    """Return the profile of the first suspect whose stack was sampled during a slowdown."""
    if snapshot is None or snapshot.trend is None:
        return None
    states = ((rank, snapshot.ranks.get(rank)) for rank in sorted(roles.suspects))
    sampled = ((rank, state.periods) for rank, state in states if state and len(state.periods) == 2)
    rank, periods = next((found for found in sampled if found[1][1].own), (0, []))
    if not periods:
        return None
    then, now = Counter[Frame](), Counter[Frame]()
    for permilles, period in ((then, periods[0]), (now, periods[1])):
        for share in period.own:
            permilles[share.frame] += round(1000 * share.share)
    before = snapshot.trend.before if periods[0].own else None
    costs = [
        LineCost(
            frame,
            before.length_s * then[frame] / 1000 if before else None,
            snapshot.trend.now.length_s * permille / 1000,
        )
        for frame, permille in now.most_common(_MAX_LINES)
    ]
    return StepProfile(rank, costs, max(max(c.now_s, c.before_s or 0.0, 1e-9) for c in costs))


def gpus(snapshot: Snapshot | None, roles: RankRoles) -> GpuTable:
    """Return the GPU readings: those of the suspects first, and then those with a fault."""

    def order(rank: int, gpu: Gpu) -> tuple[bool, bool, int]:
        faulty = gpu.lost or gpu.xids or gpu.ecc_errors or gpu.throttled
        return rank not in roles.suspects, not faulty, rank

    read = sorted(by_rank(snapshot).items() if snapshot else (), key=lambda pair: order(*pair))
    shown = [(rank, roles.of(rank), gpu) for rank, gpu in read[:_MAX_GPUS]]
    return GpuTable(shown, len(read) - len(shown))
