"""The probe of the ranks' own TCP connections. It only reads, and never sends a packet."""

import os
import time
import zlib
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from hangwatch.agent.core_share import CoreShare
from hangwatch.model import Evidence, Unavailable
from hangwatch.model.connections import Connections, Offer
from hangwatch.probes import interfaces, tcp
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.paths import PathWatch

_MAX_LISTED = 16  # addresses of each kind
# Other programs keep opening sockets, and each would have the ranks' descriptors listed again.
_LISTING_SHARE, _LONGEST_PAUSE_S = 0.0005, 40.0


class ConnectionProbe(Probe):
    """Returns the node's `Connections`."""

    name = "connections"
    interval_s = 1.0

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._watch = PathWatch()
        self._ranks: dict[int, int] = {}  # by pid
        self._owners: dict[int, int | None] = {}  # each socket's rank, by inode
        # These outlast the sockets, which a rank that has failed no longer has.
        self._interfaces: dict[str, str] = {}
        self._listening: set[str] = set()
        self._strangers: set[int] = set()  # the sockets of unknown owners at the last reading
        self._listings, self._listing_due_at = CoreShare(_LISTING_SHARE, _LONGEST_PAUSE_S), 0.0
        self._network = 0

    def start(self) -> None:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        self._network = zlib.crc32(f"{boot}{_namespace(os.getpid())}".encode())

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        ranks = {target.pid: target.rank for target in targets}
        self._read(ranks, thorough=not ranks.items() <= self._ranks.items())

    def _read(self, ranks: dict[int, int], thorough: bool) -> None:
        self._ranks, remote = ranks, {}
        for inode, health in tcp.health(partial(self._of_ranks, thorough)).items():
            if health.state == tcp.LISTENING:
                if health.local in ("0.0.0.0", "::"):
                    continue
                self._listening.add(health.local)
            elif health.local != health.remote and not health.remote.startswith("127."):
                remote[inode] = (self._owners[inode] or 0, health)
            if health.local not in self._interfaces:
                self._note_address(health.local)
        self._watch.note(remote, time.monotonic())

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float
    ) -> list[Evidence] | Unavailable:
        own = _namespace(os.getpid())
        if any(_namespace(target.pid) not in (own, None) for target in targets):
            return Unavailable(self.name, self.host, "the ranks are in another network namespace")
        try:
            # The request may be about some of the node's ranks, and the others are still watched.
            self._read(self._ranks | {one.pid: one.rank for one in targets}, thorough=True)
        except OSError as error:
            return Unavailable(self.name, self.host, f"sock_diag fails with: {error.strerror}")
        present = interfaces.read()
        offers = [one for t in targets for one in interfaces.chosen(t.environment, present)]
        offers += [Offer(at, self._interfaces[at]) for at in sorted(self._listening)]
        named = {one.address: one.interface for one in offers if one.address and one.interface}
        used = self._interfaces | named
        states = {name: present[name].problem for name in used.values() if name in present}
        unmatched = any(offer.address is None for offer in offers)
        usable = list(interfaces.candidates(present))[:_MAX_LISTED] if unmatched else []
        return [
            Connections(
                host=self.host,
                network=self._network,
                interfaces=used,
                paths=self._watch.troubled(time.monotonic()),
                links={name: state for name, state in states.items() if state},
                offers=tuple(dict.fromkeys(offers))[:_MAX_LISTED],
                usable=tuple(usable),
            )
        ]

    def _of_ranks(self, thorough: bool, inodes: Collection[int]) -> list[int]:
        """Pick the ranks' sockets.

        Listing their descriptors is costly, so that waits until a new socket is seen a second time.
        """
        earlier, self._strangers = self._strangers, set(inodes).difference(self._owners)
        if thorough or (earlier & self._strangers and time.monotonic() >= self._listing_due_at):
            began_s = time.thread_time()
            owners = {i: rank for pid, rank in self._ranks.items() for i in tcp.socket_inodes(pid)}
            self._owners = {inode: owners.get(inode) for inode in inodes}
            self._listings.spend(time.thread_time() - began_s)
            self._listing_due_at = time.monotonic() + self._listings.pause_s
        return [inode for inode in inodes if self._owners.get(inode) is not None]

    def _note_address(self, address: str) -> None:
        names = (name for name, one in interfaces.read().items() if address in one.addresses)
        self._interfaces[address] = next(names, "lo" if address.startswith("127.") else "")
        known = dict(self._interfaces)
        self.send_ahead([Connections(host=self.host, network=self._network, interfaces=known)])


def _namespace(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
