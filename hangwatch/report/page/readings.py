"""What the snapshot measured: the lines at which a slow rank spends its step, and the GPUs."""

from collections import Counter
from dataclasses import dataclass

from hangwatch.diagnosis.gpus import by_rank
from hangwatch.model import Frame, Gpu, Snapshot
from hangwatch.report.page.roles import Role, Roles

_MAX_LINES = 6
_MAX_GPUS = 8


@dataclass
class Cost:
    frame: Frame
    before_s: float | None
    now_s: float


@dataclass
class Profile:
    rank: int
    costs: list[Cost]
    longest_s: float


@dataclass
class Gpus:
    shown: list[tuple[int, Role, Gpu]]
    left_out: int


def profile(snapshot: Snapshot | None, roles: Roles) -> Profile | None:
    """Of the first suspect whose stack was sampled."""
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
        Cost(
            frame,
            before.length_s * then[frame] / 1000 if before else None,
            snapshot.trend.now.length_s * permille / 1000,
        )
        for frame, permille in now.most_common(_MAX_LINES)
    ]
    return Profile(rank, costs, max(max(c.now_s, c.before_s or 0.0, 1e-9) for c in costs))


def gpus(snapshot: Snapshot | None, roles: Roles) -> Gpus:
    """The suspects' first, then those with a fault."""

    def order(rank: int, gpu: Gpu) -> tuple[bool, bool, int]:
        faulty = gpu.lost or gpu.xids or gpu.ecc_errors or gpu.throttled
        return rank not in roles.suspects, not faulty, rank

    read = sorted(by_rank(snapshot).items() if snapshot else (), key=lambda pair: order(*pair))
    shown = [(rank, roles.of(rank), gpu) for rank, gpu in read[:_MAX_GPUS]]
    return Gpus(shown, len(read) - len(shown))
