"""The job's course as paths for an SVG: the step's time by part, and the GPUs' use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from hangwatch.model import Incident, Snapshot
from hangwatch.model.record import MAX_POINTS, Point, Record

# The drawing's units. The template leaves room around them for the axes.
WIDTH, HEIGHT, GPU_HEIGHT = 940, 220, 100

Tick = tuple[float, str]


@dataclass
class Course:
    points: list[Point]
    thinned: bool
    restarts: bool  # the steps' numbers fall back, so the points are evenly spaced
    steps: list[Tick]
    events: list[Tick]
    times: list[Tick]
    areas: dict[str, str]  # by part
    cut: list[float]  # where a step is longer than the plot is high
    waiting_known: int  # points
    gpu_line: str
    gpu_area: str
    gpu_gaps: list[tuple[float, float]]
    width: int = WIDTH
    height: int = HEIGHT
    gpu_height: int = GPU_HEIGHT


def draw(
    incident: Incident | None, snapshot: Snapshot | None, record: Record | None
) -> Course | None:
    sound = [
        Point(p.step, p.length_s, _known(p.data_s) or 0.0, _known(p.waiting_s), _known(p.gpu))
        for p in (record.points if record else ())
        if _known(p.length_s) is not None
    ]
    if not sound:
        return None
    points = sound[:: -math.ceil(len(sound) / MAX_POINTS)][::-1]
    numbers = [point.step for point in points]
    restarts = any(a >= b for a, b in pairwise(numbers))
    ends = list(range(1, len(points) + 1)) if restarts else numbers
    # A point is the average since the one before, so it is drawn level over that span.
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
    noted = ((since, "slower from"), (incident.step if incident else None, "incident at"))
    events = [
        (x(step), f"{what} step {step:,}")
        for step, what in noted
        if step is not None and not restarts and start <= step <= ends[-1]
    ]
    top_s, times = _time_axis([point.length_s for point in points])
    line, area, gaps = _gpu(points, spans)
    return Course(
        points,
        thinned=len(points) < len(sound),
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
    return value if value is not None and 0 <= value < 1e9 else None


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def _time_axis(lengths: list[float]) -> tuple[float, list[Tick]]:
    """One long step, such as the first, which compiles, must not flatten all the others."""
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
    return "".join(f"V{y:.1f}H{end}" for (_, end), y in zip(spans, heights, strict=True))


def _areas(points: list[Point], spans: list[tuple[float, float]], top_s: float) -> dict[str, str]:
    """The highest first: each is drawn from the axis, over the one before."""
    rest = [max(0.0, p.length_s - p.data_s - (p.waiting_s or 0.0)) for p in points]
    data = [min(p.length_s, below + p.data_s) for p, below in zip(points, rest, strict=True)]
    tops = {"waiting": [point.length_s for point in points], "data": data, "rest": rest}
    heights = {part: [HEIGHT * (1 - min(1, s / top_s)) for s in tops[part]] for part in tops}
    return {part: f"M0 {HEIGHT}{_levels(spans, ys)}V{HEIGHT}Z" for part, ys in heights.items()}


def _gpu(
    points: list[Point], spans: list[tuple[float, float]]
) -> tuple[str, str, list[tuple[float, float]]]:
    """A line, the area beneath it, and the spans without a reading, where there is neither."""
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
