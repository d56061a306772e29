"""What the probe makes of a stand-in for sysfs, and when a port's trouble is a job's cause."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_ray import FakeRay, call, task
from msgspec.structs import replace
from rdma_tree import DOWN, UP, RdmaTree
from states import channel, dead, reported, snapshot, state

from hangwatch.diagnosis import explain_trend
from hangwatch.model import Ending, Error, Gpu, GpuReading, Lost, Unavailable, evidence
from hangwatch.model.evidence import GpuChange
from hangwatch.model.ports import PortReading
from hangwatch.probes import ports, rdma_files, rises
from hangwatch.probes.base import ProbeTarget
from hangwatch.report import render
from hangwatch.report.loading import load_snapshot

GIB = 2**28  # in the units of port_xmit_data


class Node(RdmaTree):
    """A probe on a stand-in and a fake clock. This process is the only rank."""

    def __init__(self, root):
        super().__init__(root)
        self.now, self.environment, self.files = 1000.0, {}, []
        self.probe = ports.PortProbe("n1")

    def start(self, *opened):
        for number in opened:
            self.files.append((self.root / f"uverbs{number}").open("w"))
        self.probe.start()

    def run(self, seconds=3, name="mlx5_0", **rises):
        self.now += seconds
        self.add_to(name, **rises)
        self.probe.poll([ProbeTarget(4, os.getpid(), self.environment)])

    def collect(self, quiet_s=0.0):
        found = self.probe.collect(
            [ProbeTarget(4, os.getpid(), self.environment, None, quiet_s)], 1
        )
        return evidence.unpack(evidence.pack(found))

    def troubles(self, quiet_s=0.0):
        return [(one.port, one.trouble, one.ranks) for one in self.collect(quiet_s)]


@pytest.fixture
def node(tmp_path, monkeypatch):
    made = Node(tmp_path)
    monkeypatch.setattr(rdma_files, "CLASSES", tmp_path)
    for module in (ports, rises):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: made.now))
    yield made
    for file in made.files:
        file.close()


def test_old_errors_uncabled_ports_and_ordinary_noise_are_no_evidence(node):
    node.add_usual()
    node.start(0)
    for _ in range(40):
        node.run(60, port_xmit_data=GIB, symbol_error=1, port_xmit_wait=10**9, port_rcv_errors=9)
    node.run(name="mlx5_1", port_xmit_data=GIB, local_ack_timeout_err=900)  # a neighbour's
    node.set("mlx5_2", link_downed=0, port_rcv_errors=0)  # Somebody has reset the counters.
    node.set("mlx5_8", **UP)  # and plugged in a cable
    assert node.collect() == [] and not node.probe.ahead[1]


def test_a_node_without_ports_has_no_evidence(node):
    shutil.rmtree(node.root / "infiniband")
    node.start()
    assert node.collect() == []


def test_a_port_that_goes_down_is_dated_though_its_counter_is_at_the_ceiling(node):
    node.add_usual()
    node.start(0)
    node.run(port_xmit_data=GIB)
    node.set("mlx5_0", **DOWN)
    node.run()
    node.run(30)
    assert [(one.trouble, one.ranks, one.age_s) for one in node.probe.ahead[1]] == [
        ("down", (4,), 0.0)
    ]
    common = {"host": "n1", "port": "mlx5_0:1", "ranks": (4,), "idle_s": 33.0}
    ages = {"age_s": 30.0, "first_age_s": 30.0}
    assert node.collect() == [PortReading(trouble="down", state="DOWN", **common, **ages)]
    node.set("mlx5_0", **UP | {"rate": "100 Gb/sec (1X NDR)"})
    flapped, slower = node.collect()
    assert (flapped.trouble, slower.trouble, slower.rates_gbps) == ("flapped", "slower", (400, 100))
    node.set("mlx5_0", **UP)
    assert node.troubles() == [("mlx5_0:1", "flapped", (4,))]


@pytest.mark.parametrize(
    ("link_layer", "values", "trouble"),
    [
        ("InfiniBand", {"link_downed": 1}, "flapped"),
        ("InfiniBand", {"state": "2: INIT"}, "down"),
        ("InfiniBand", {"symbol_error": 500}, "errors"),
        ("InfiniBand", {"local_link_integrity_errors": 1}, "errors"),
        ("InfiniBand", {"local_ack_timeout_err": 56, "rnr_nak_retry_err": 9}, "retries"),
        ("InfiniBand", {"carrier": 0, "carrier_changes": 1}, None),
        ("Ethernet", {"carrier_changes": 2}, "flapped"),
        ("Unknown", {"carrier": 0}, "down"),
        ("Unknown", {"no_completion_cmds": 1}, "errors"),
        ("Unknown", {"unresponsive_remote_events": 40}, "retries"),
    ],
)
def test_each_kind_of_adapter_shows_its_troubles(node, link_layer, values, trouble):
    node.add("rdma0", link_layer)
    node.start(0)
    node.run(name="rdma0", **{"rx_bytes" if link_layer == "Unknown" else "port_rcv_data": GIB})
    node.set("rdma0", **values)
    assert node.troubles() == ([("rdma0:1", trouble, (4,))] if trouble else [])


def test_a_port_is_the_jobs_only_with_traffic_and_an_open_adapter_even_after_the_rank_dies(node):
    for number in range(4):
        node.add(f"mlx5_{number}")
    node.environment["NCCL_IB_HCA"] = "^mlx5_3"
    node.start(0, 1, 3)
    for number in (0, 2, 3):
        node.run(name=f"mlx5_{number}", port_xmit_data=GIB)
    for file in node.files:
        file.close()
    shutil.rmtree(node.root / "infiniband/mlx5_0")
    for number in (1, 2, 3):
        node.set(f"mlx5_{number}", **DOWN)
    found = [(one.state, one.ranks) for one in node.collect()]
    assert found == [("GONE", (4,)), ("DOWN", ()), ("DOWN", ()), ("DOWN", ())]


def test_bytes_that_stop_are_reported_only_in_a_stall_and_retries_only_while_recent(node):
    node.add("mlx5_0")
    node.start(0)
    node.run(port_xmit_data=GIB)
    node.run(40)
    assert (node.troubles(), node.troubles(40)) == ([], [("mlx5_0:1", "idle", (4,))])
    node.run(local_ack_timeout_err=70, port_xmit_data=GIB)
    assert node.troubles() == [("mlx5_0:1", "retries", (4,))]
    node.run(600, port_xmit_data=GIB)
    assert node.troubles(30) == []
    node.run(40)
    assert node.troubles(40) == [("mlx5_0:1", "idle", (4,))]


@pytest.mark.parametrize("nonsense", ["", "N/A (no PMA)", "-1", "9" * 5000, "\udcff\0", "²"])
def test_nonsense_is_unknown_and_never_a_change(node, nonsense):
    node.add("mlx5_0", link_downed=3)
    node.start(0)
    for name in ("state", "rate", "counters/link_downed", "counters/port_xmit_data"):
        (node.root / "infiniband/mlx5_0/ports/1" / name).write_bytes(os.fsencode(nonsense))
    assert node.collect() == [Unavailable("ports", "n1", "a port has a state that cannot be read")]
    node.set("mlx5_0", **UP, link_downed=3, port_xmit_data=0)
    assert node.collect() == []


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("", None),
        ("mlx5", None),
        ("mlx5_10,mlx5_2", True),
        ("=mlx5_10:1", True),
        ("=mlx5_10:2", False),
        ("=mlx5_1", False),
        ("^mlx5_1", False),
        ("^=mlx5_1", None),
        ("^=mlx5_10", False),
    ],
)
def test_nccls_list_of_adapters(node, listed, expected):
    node.add("mlx5_10")
    [port] = rdma_files.find_ports()
    assert rdma_files.chosen_by_nccl(port, {"NCCL_IB_HCA": listed}) is expected


WORLD = channel(range(3))
CALL = (WORLD, "all_reduce", 5)


def port(rank=1, trouble="down", age_s=33.0, **fields):
    fields = {"ranks": (rank,), "first_age_s": age_s, "port": "mlx5_2:1", "state": "DOWN"} | fields
    return PortReading(host=f"n{rank}", trouble=trouble, age_s=age_s, **fields)


def job(*readings, last=CALL):
    """Return a snapshot of three nodes that have stood still for 35 s."""
    states = [state(rank, [call] if call else []) for rank, call in enumerate((CALL, CALL, last))]
    for one in states:
        one.beat.host = f"n{one.beat.rank}"
        one.beat.call_age_s = one.beat.progress_age_s = 35.0
    return snapshot(*states, overdue=True, evidence=readings)


def test_a_port_that_went_down_leads_and_its_victims_retries_accuse_nobody():
    retries = [port(r, "retries", rises={"local_ack_timeout_err": 56}) for r in (0, 2)]
    incident = reported(job(*retries, port(rises={"link_downed": 1}, idle_s=35.0)))
    assert incident.headline.startswith("RDMA port mlx5_2:1 of n1 went down 33 s ago; ")
    assert (incident.bad_nodes, [one.rank for one in incident.suspects]) == (["n1"], [1])
    assert incident.evidence[-2:] == [
        "Port mlx5_2:1 of n1: state DOWN, used by rank 1, link_downed +1, no bytes moved for 35 s.",
        "Not shown to be the cause: RDMA packets of nodes n0, n2 are lost or unanswered "
        "(local_ack_timeout_err), which a fault of any peer or switch can cause.",
    ]


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (job(port(age_s=7200.0)), "went down 2 h ago"),
        (job(port(ranks=())), "the job was not seen to use it"),
        (job(port(2), last=None), "mlx5_2:1 of n2 went down"),
        (job(port(2), last=(WORLD, "barrier", 7)), "mlx5_2:1 of n2 went down"),
        (job(port(trouble="errors", first_age_s=7200.0, rises={"symbol_error": 9000})), "+9,000"),
        (job(port(trouble="slower", rates_gbps=(400, 100))), "from 400 to 100 Gb/s"),
        (job(port(trouble="retries", rises={"rnr_nak_retry_err": 9})), "rnr_nak_retry_err"),
        (job(port(0, "idle"), port(1, "idle")), "nodes n0, n1 are up and without errors"),
    ],
)
def test_trouble_that_does_not_explain_the_waits_is_one_line_of_evidence(found, said):
    incident, without = reported(found), reported(replace(found, evidence=()))
    assert (incident.headline, incident.bad_nodes) == (without.headline, [])
    assert incident.evidence[:-1] == without.evidence and said in incident.evidence[-1]


def test_idle_ports_are_no_news_while_a_rank_is_stuck_in_its_own_code():
    assert "RDMA" not in "".join(reported(job(port(0, "idle"), last=None)).evidence)


def test_a_job_on_one_node_needs_no_port():
    found = job(port())
    for one in found.ranks.values():
        one.beat.host = "n1"
    assert reported(found).bad_nodes == []


@pytest.mark.parametrize("second", ["down", "flapped"])
def test_ports_of_several_nodes_that_fail_together_blame_the_switch(second):
    incident = reported(job(port(0), port(1, second, 31.0), port(2, age_s=7200.0)))
    assert incident.headline.startswith("RDMA ports of nodes n0, n1 went down")
    assert (incident.bad_nodes, incident.suspects) == ([], [])
    assert "switch" in incident.advice[0]


def test_nvlinks_that_fail_on_several_nodes_blame_none_of_them():
    first, second = (GpuReading(rank, Gpu(f"GPU-{rank}", 0, xids=[74])) for rank in (0, 1))
    assert reported(job(first)).bad_nodes == ["n0"]
    incident = reported(job(first, second))
    assert incident.bad_nodes == [] and "switches" in incident.advice[0]


def test_a_port_does_not_take_the_blame_for_a_node_that_was_lost_behind_another():
    found = job(port())
    lost = Lost("n2", 30.0, [found.ranks.pop(2).beat], coincides=True)
    assert reported(replace(found, lost=(lost,))).bad_nodes == ["n2"]


def test_a_job_that_died_of_network_errors_names_the_port():
    found = job(port(trouble="flapped"))
    error = Error("DistBackendError: NCCL error: remote process exited or a network error", ())
    for one in found.ranks.values():
        dead(one, Ending("exception", 2.0, "train", 1, None, (), error))
    assert reported(found).bad_nodes == ["n1"]


def test_a_port_that_has_failed_is_in_the_evidence_of_a_stuck_actor():
    fake = FakeRay().driver(call("Rollout")).add("Rollout", task()).run(1)
    fake.core.job.nodes.all["n1"].unasked_evidence = (evidence.pack([port(age_s=0.0)]), fake.now)
    [incident] = fake.run(15).incidents
    assert incident.bad_nodes == [] and "mlx5_2:1 of n1 went down" in incident.evidence[-2]


def slow(case, first_age_s, kind):
    """Return the incident of a stored slow job, with a slow link under its last suspect."""
    found = load_snapshot(Path(__file__).parents[1] / f"golden/slow/{case}/input/snapshot.json")
    rank = explain_trend(found).suspects[-1].rank
    if kind == "port":
        reading = port(rank, "slower", first_age_s, rates_gbps=(400, 100))
        reading = replace(reading, host=found.ranks[rank].beat.host)
    else:
        change = GpuChange("pcie_lanes_lost", 8, first_age_s, first_age_s)
        reading = GpuReading(rank, Gpu("GPU-a", 0, utilisation=90, changes=[change]))
    found = replace(found, evidence=(reading,), size=found.size + 1)
    return render(explain_trend(found), found)


@pytest.mark.parametrize(
    ("kind", "said"), [("port", "to 100 Gb/s"), ("gpu", "lost PCIe lanes (8)")]
)
def test_a_slow_link_explains_only_time_that_has_been_lost_in_transfers_since(kind, said):
    incident = slow("communicating-1+vitals", 20.0, kind)
    assert said in incident.headline and incident.bad_nodes
    for aside in (slow("communicating-1+vitals", 9e4, kind), slow("reading-2", 20.0, kind)):
        assert said in "".join(aside.evidence) and not aside.bad_nodes
