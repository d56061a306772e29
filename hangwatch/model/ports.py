"""The evidence about RDMA ports."""

from typing import Literal

from msgspec import field

from hangwatch.model.calls import Rank
from hangwatch.model.node_reading import NodeReading

# down: it was active, and is not now. flapped: it has failed, and is active again. slower: its rate
# is below the one that it had. errors: its link damages packets. retries: its packets have gone
# unanswered or been dropped, which may be anybody's fault. idle: its bytes have stopped moving.
PortTrouble = Literal["down", "flapped", "slower", "errors", "retries", "idle"]


class PortReading(NodeReading, frozen=True, kw_only=True, omit_defaults=True, tag="ports"):
    """One thing that has gone wrong with a port since the job began."""

    port: str  # the adapter and the port's number, as in `mlx5_0:1`
    trouble: PortTrouble
    ranks: tuple[Rank, ...] = ()  # those that use it
    state: str | None = None
    rates_gbps: tuple[float, float] | None = None  # before and now, if it has fallen
    rises: dict[str, int] = field(default_factory=dict)  # by the kernel's name for the counter
    idle_s: float | None = None  # since bytes last moved; None if none were seen to
