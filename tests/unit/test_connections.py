"""What readings of sockets say about their paths, and which node the paths then point to."""

import itertools
import os
import socket
from pathlib import Path

import pytest
from jobs import until
from msgspec.structs import replace
from states import beat, channel, dead, reported, snapshot, state

from hangwatch.diagnosis import explain_trend
from hangwatch.doctor import network
from hangwatch.model import Ending, Error, Lost, Unavailable, evidence
from hangwatch.model.connections import Connections, Offer, Pace, TroubledPath
from hangwatch.model.ports import PortReading
from hangwatch.probes import interfaces, tcp
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.connections import ConnectionProbe
from hangwatch.probes.interfaces import Interface
from hangwatch.probes.paths import PathWatch
from hangwatch.report import render
from hangwatch.report.loading import load_snapshot

OPEN = tcp.Health(1, "10.0.0.1", "10.0.0.2", 4000)
FAST, SLOW = Pace(1e9, 0.0002), Pace(1e6, 0.04)


def watched(*readings):
    """Return the troubles after a reading of one socket each second. None is a closed socket."""
    watch = PathWatch()
    for now, fields in enumerate(readings):
        watch.note({} if fields is None else {7: (3, OPEN._replace(**fields))}, now)
    return watch.troubled(len(readings) - 1)


def flowing(*seconds, **fields):
    """Return readings from the bytes sent and the busy time in each second."""
    sent, busy = (itertools.accumulate(column, initial=0) for column in zip(*seconds, strict=True))
    return [{"sent": s, "busy_s": b, **fields} for s, b in zip(sent, busy, strict=True)]


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([{"queued": 9}] * 3, ["unanswered"]),
        ([{"queued": 9, "retries": 3}], ["unanswered"]),
        ([{}] * 9 + [{"queued": 9, "retries": 1}], []),
        ([{"queued": 9, "sent": sent} for sent in range(9)], []),
        ([{"queued": 9}] * 3 + [{"sent": 9}], []),
        ([{"queued": 9}] * 3 + [None] * 5, ["unanswered"]),
        ([{"queued": 9}] * 3 + [None] * 30, []),
        ([{"queued": 9, "window_closed": True}] * 3, ["closed"]),
        ([{"unread": 9}] * 3, ["unread"]),
        ([{"unread": 9, "received": count} for count in range(9)], []),
        ([{"state": tcp.CONNECTING}], []),
        ([{"state": tcp.CONNECTING, "retries": 1}, None], ["connecting"]),
        ([{"state": tcp.CONNECTING, "retries": 1}, {}], []),
    ],
)
def test_a_connection_is_in_trouble_only_while_its_bytes_stand_still(readings, expected):
    assert [path.trouble for path in watched(*readings)] == expected


def test_a_failure_is_forgotten_once_a_new_connection_works_on_its_path():
    watch = PathWatch()
    watch.note({7: (0, OPEN._replace(queued=9, retries=5))}, 1)
    watch.note({8: (0, OPEN)}, 2)
    assert watch.troubled(2) == ()


def test_a_path_is_slow_only_against_its_own_past():
    quick, slow, small = (10**8, 0.1), (10**6, 0.9), (100, 0.01)
    [path] = watched(*flowing(*[quick] * 5, *[slow] * 40, backlog=True))
    assert (path.trouble, path.ranks, path.age_s, path.congested) == ("slow", (3,), 40, True)
    assert (path.before.rate, path.busy) == (pytest.approx(1e9), pytest.approx(0.9))
    assert not watched(*flowing(*[quick] * 5, *[slow] * 5))[0].congested
    for seconds in (
        [small] * 5 + [slow] * 9,
        [quick] * 5 + [small] * 9,
        [quick] * 5 + [slow],
        [quick] * 5 + [slow] * 5 + [quick] * 3,
        [quick] * 5 + [slow] * 5 + [(10**5, 0.002)],
    ):
        assert watched(*flowing(*seconds, backlog=True)) == ()


@pytest.mark.parametrize(("family", "host"), [(2, "127.0.0.1"), (10, "::ffff:127.0.0.1")])
def test_the_kernel_tells_a_closed_window_from_a_lost_packet(family, host):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(family) as sender,
    ):
        sender.connect((host, server.getsockname()[1]))
        sender.setblocking(False)
        inode = os.fstat(sender.fileno()).st_ino

        def full():
            try:
                sender.send(bytes(2**20))
            except BlockingIOError:
                health = tcp.health(lambda inodes: [inode])[inode]
                return health.window_closed and health

        health = until(full, limit_s=20, pause_s=0.001)
        assert (health.remote, health.remote_port) == server.getsockname()
        assert health.queued and health.sent and health.rtt_s


def test_the_probe_reports_only_its_ranks_sockets_and_says_what_it_cannot_read(monkeypatch):
    probe = ConnectionProbe("n1")
    probe.start()
    with socket.create_server(("127.0.0.9", 0)):
        [foreign] = probe.collect([ProbeTarget(0, os.getppid(), {})], 1)
        own = probe.collect([ProbeTarget(1, os.getpid(), {"GLOO_SOCKET_IFNAME": "none0"})], 1)
    [own] = evidence.unpack(evidence.pack(own))
    assert "127.0.0.9" not in foreign.interfaces
    assert {Offer("127.0.0.9", "lo"), Offer(None, None, "GLOO_SOCKET_IFNAME", "none0")} <= {
        *own.offers
    }
    monkeypatch.setattr(tcp, "_NETLINK_SOCK_DIAG", 99)
    assert isinstance(probe.collect([ProbeTarget(1, os.getpid(), {})], 1), Unavailable)


@pytest.mark.parametrize(
    ("backend", "setting", "expected"),
    [
        ("NCCL", "eth", "eth10"),
        ("NCCL", "=eth1", None),
        ("NCCL", "bond,ib", "ib1"),
        ("NCCL", "^lo,eth", "ib1"),
        ("NCCL", "^=lo,eth", "eth10"),
        ("NCCL", "^docker", "lo"),
        ("GLOO", "eth", None),
        ("GLOO", "ib0", None),
        ("GLOO", "ib1,eth10", "ib1"),
        ("GLOO", "ib1,eth2", None),
    ],
)
def test_each_backend_reads_its_setting_in_its_own_way(backend, setting, expected):
    present = {
        "lo": Interface(("127.0.0.1",)),
        "eth1": Interface(()),
        "eth10": Interface(("10.0.0.1",)),
        "ib0": Interface(("10.1.0.1",), "no carrier"),
        "ib1": Interface(("10.2.0.1",)),
    }
    [offer] = interfaces.chosen({f"{backend}_SOCKET_IFNAME": setting}, present)
    assert offer.interface == expected


@pytest.mark.parametrize(
    ("setting", "level"), [("", "ok"), ("ib", "ok"), ("^ib", "limited"), ("eth0", "broken")]
)
def test_the_doctor_tries_the_setting_before_a_job(monkeypatch, setting, level):
    present = {"lo": Interface(("127.0.0.1",)), "ib1": Interface(("10.2.0.1",))}
    monkeypatch.setattr(interfaces, "read", lambda: present)
    [result] = network.check({"NCCL_SOCKET_IFNAME": setting})
    assert result.level == level and "ib1 (10.2.0.1)" in result.text


def address(node):
    return f"10.0.0.{node}"


def path(source, target, trouble="unanswered", age_s=30.0, **fields):
    return TroubledPath(trouble, (source,), address(source), address(target), 4000, age_s, **fields)


def readings(paths=(), size=4, **by_node):
    """Return each node's reading. A keyword such as `n2` has further fields for that node."""
    return tuple(
        Connections(
            host=f"n{node}",
            paths=tuple(one for one in paths if one.ranks == (node,)),
            **{"network": node, "interfaces": {address(node): "ib0"}} | by_node.get(f"n{node}", {}),
        )
        for node in range(size)
    )


def ranks(size=4, backend="gloo", step=5):
    """Return ranks that have all been in one call for 31 s, each on the node of its number."""
    calls = [(channel(range(size), backend=backend), "all_reduce", 10, {"step": step})]
    found = [state(rank, calls) for rank in range(size)]
    for one in found:
        one.beat = replace(one.beat, host=f"n{one.beat.rank}", step=step, progress_age_s=31.0)
    return found


def stalled(paths=(), states=None, **by_node):
    found = readings(paths, **by_node)
    return reported(snapshot(*states or ranks(), overdue=True, evidence=found))


DOWN, NO_CARRIER = ({"links": {"ib0": problem}} for problem in ("down", "no carrier"))


@pytest.mark.parametrize(
    ("pairs", "links", "bad", "headline"),
    [
        ([(1, 2), (2, 3)], {}, [2], "connections through ib0 of n2 (10.0.0.2) get no answer;"),
        ([(0, 2), (1, 2)], {}, [2], "connections through ib0 of n2"),
        ([(1, 2), (2, 1)], {}, [1, 2], "connections between ib0 of n1 (10.0.0.1) and ib0 of n2"),
        ([(0, 1), (2, 3)], {}, [], "the network fabric is at fault"),
        ([(0, 1), (1, 2), (2, 0)], {}, [], "the network fabric is at fault"),
        ([(1, 2)], {"n2": NO_CARRIER}, [2], "ib0 of n2 (10.0.0.2) has no carrier"),
        ([(1, 2)], {"n1": DOWN, "n2": NO_CARRIER}, [1], "ib0 of n1 (10.0.0.1) is down"),
        ([(1, 2)], {"n1": NO_CARRIER, "n2": NO_CARRIER}, [1, 2], "connections between"),
        ([(0, 1), (2, 3)], {"n1": DOWN, "n3": DOWN}, [1, 3], "ib0 of n1 (10.0.0.1) is down and"),
        ([(0, 1), (2, 3)], {f"n{n}": NO_CARRIER for n in range(4)}, [], "the network fabric"),
    ],
)
def test_the_fault_is_what_the_failing_connections_have_in_common(pairs, links, bad, headline):
    incident = stalled([path(*pair) for pair in pairs], **links)
    assert incident.headline.startswith(headline)
    assert incident.bad_nodes == [f"n{node}" for node in bad]
    assert [suspect.rank for suspect in incident.suspects] == bad


def test_a_failure_that_does_not_explain_the_waits_is_only_evidence():
    sleeping = ranks()
    sleeping[3] = replace(state(3, blocked=False), beat=beat(3, [(channel(range(4)), 0)]))
    for incident in (
        stalled([path(1, 2), path(2, 3)], sleeping),
        stalled([path(1, 2, age_s=900), path(2, 3, age_s=900)]),
        stalled([path(1, 77), path(1, 78)]),
    ):
        assert incident.bad_nodes == [] and incident.headline.startswith("rank")
        assert any(line.startswith("Not shown to be the cause") for line in incident.evidence)


@pytest.mark.parametrize(("down", "bad"), [([2], ["n2"]), ([2, 3], [])])
def test_the_peer_of_a_failed_port_is_not_blamed_for_its_own_unanswered_bytes(down, bad):
    ports = [PortReading(host=f"n{n}", port="mlx5_0:1", trouble="down", ranks=(n,)) for n in down]
    found = snapshot(*ranks(), overdue=True, evidence=(*readings([path(1, 2)]), *ports))
    assert reported(found).bad_nodes == bad


def test_a_closed_window_points_to_the_last_reader_and_makes_no_bad_node():
    incident = stalled([path(0, 1, "closed"), path(1, 2, "closed"), path(2, 1, "unread")])
    assert incident.headline.startswith("rank 2 on n2 does not read what n1 sends")
    assert (incident.bad_nodes, incident.suspects) == ([], [])


def with_lost(lost, paths, step=5, silent_s=31.0, size=4, **by_node):
    states = ranks(size)
    nodes = [Lost(f"n{n}", silent_s, [replace(states[n].beat, step=step)]) for n in lost]
    heard = [one for one in states if one.beat.rank not in lost]
    found = snapshot(*heard, overdue=True, evidence=readings(paths, **by_node), lost=nodes)
    return reported(replace(found, size=size))


def test_a_node_that_is_cut_off_does_not_blame_the_nodes_that_it_has_lost():
    assert with_lost([1, 2, 3], [path(0, 1)]).bad_nodes == ["n0"]
    assert with_lost([2], [path(1, 2)]).bad_nodes == ["n2"]
    assert with_lost([2, 3], [path(1, 2), path(0, 3)]).bad_nodes == ["n2", "n3"]
    # Between two nodes there may be only a cable, so a lost carrier can be the peer's death.
    assert with_lost([1], [path(0, 1)], size=2, n0=NO_CARRIER).bad_nodes == ["n1"]
    assert with_lost([1], [path(0, 1)], size=2, n0=DOWN).bad_nodes == ["n0"]


def test_a_node_that_trained_on_without_hangwatchs_link_is_bad_only_if_its_data_stops_too():
    incident = with_lost([2], [], step=1, silent_s=300.0)
    assert (incident.kind, incident.bad_nodes) == ("node_lost", [])
    assert "only hangwatch's own connection" in " ".join(incident.evidence)
    assert with_lost([2], [path(1, 2)], step=1, silent_s=300.0).bad_nodes == ["n2"]
    assert with_lost([2], []).bad_nodes == ["n2"]


def slow_path(source, target, now=SLOW, **fields):
    fields = {"busy": 0.9, "congested": True, "before": FAST, "now": now, **fields}
    return path(source, target, "slow", **fields)


@pytest.mark.parametrize(
    ("paths", "bad"),
    [
        ([slow_path(1, 2), slow_path(0, 1, congested=False)], ["n1"]),
        ([slow_path(1, 2), slow_path(0, 1, Pace(1e6, 0.002), congested=False)], ["n1", "n2"]),
        ([slow_path(1, 2, congested=False), slow_path(0, 1, congested=False)], []),
        ([path(1, 2), slow_path(0, 1)], ["n1"]),
        ([path(1, 2), slow_path(1, 2), slow_path(0, 1, congested=False)], ["n1"]),
        ([path(1, 2), slow_path(0, 1, congested=False)], ["n1", "n2"]),
        ([slow_path(1, 2, busy=0.1), slow_path(0, 1, busy=0.1)], []),
    ],
)
def test_a_slow_path_counts_if_it_is_congested_and_takes_the_time(paths, bad):
    assert stalled(paths).bad_nodes == bad


def test_a_slow_path_explains_a_slowdown_only_if_it_began_with_it():
    folder = Path(__file__).parents[1] / "golden/slow/communicating-1+vitals"
    found = load_snapshot(folder / "input/snapshot.json")
    found.ranks[0].beat.host = "n0"
    for age_s, bad in ((20, ["n0"]), (9000, [])):
        paths = [slow_path(0, 1, age_s=age_s), slow_path(0, 2, age_s=age_s)]
        seen = replace(found, evidence=readings(paths))
        assert render(explain_trend(seen), seen).bad_nodes == bad


def told(setting, at, variable="NCCL_SOCKET_IFNAME"):
    return {"offers": (Offer(at, at and setting, variable, setting),), "usable": ("ib0",)}


DOCKER = {"offers": (Offer("172.18.0.1", "br-1f"), Offer("127.0.0.1", "lo"))}


@pytest.mark.parametrize(
    ("by_node", "headline"),
    [
        ({"n2": told("lo", "127.0.0.1")}, "node n2 listens on lo (127.0.0.1, by NCCL_SOCKET_IF"),
        ({"n2": told("eth9", None)}, "NCCL_SOCKET_IFNAME=eth9 matches no usable interface on"),
        ({"n1": DOCKER, "n2": DOCKER}, "nodes n1, n2 all listen on br-1f (172.18.0.1), so each"),
        ({"n2": told("lo", "127.0.0.1", "GLOO_SOCKET_IFNAME")}, "ranks 0-3 are all in"),
        ({f"n{n}": {"network": 1, **told("lo", "127.0.0.1")} for n in range(4)}, "ranks 0-3 are"),
    ],
)
def test_an_address_that_cannot_work_explains_only_a_start_up(by_node, headline):
    incident = stalled(states=ranks(backend="nccl", step=0), **by_node)
    assert incident.headline.startswith(headline) and incident.bad_nodes == []
    assert stalled(states=ranks(backend="nccl"), **by_node).headline.startswith("ranks 0-3 are")


def test_an_attempt_to_connect_counts_only_towards_a_node_of_the_job():
    starting = ranks(backend="nccl", step=0)
    incident = stalled([path(1, 2, "connecting")], starting)
    expected = "n1 cannot connect from ib0 (10.0.0.1) to 10.0.0.2:4000, on ib0 of n2;"
    assert incident.headline.startswith(expected) and incident.bad_nodes == []
    assert "connect" not in stalled([path(1, 77, "connecting")], starting).headline


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        ("NCCL error\nconnect to 10.0.0.2<4000> returned Connection refused", "to 10.0.0.2:4000"),
        ("gloo/socket.cc: connect: Network is unreachable", "to its peers, for lack of a route"),
        ("gloo/pair.cc: Read error [10.0.0.2]:4000: Connection reset by peer", None),
        ("cannot connect to the data server [10.0.0.2]:4000", None),
    ],
)
def test_a_refused_attempt_is_read_from_the_backends_error(error, headline):
    states = ranks(step=0)
    ending = Ending("exception", 1, "startup", 1, error=Error(f"RuntimeError: {error}"))
    found = snapshot(*states[:1], dead(states[1], ending), *states[2:], evidence=readings())
    said = reported(replace(found, over=True)).headline
    assert said.startswith(f"n1 cannot connect {headline}") if headline else "n1" not in said
