"""Which GPU belongs to a rank, and when a reading makes a rank a suspect."""

import msgspec
import pytest
from states import blamed, channel, reported, snapshot, state

from hangwatch.diagnosis.gpus import held_back, outlier
from hangwatch.model import Gpu, GpuReading
from hangwatch.model.evidence import GpuChange
from hangwatch.node.abridging import abridge
from hangwatch.probes.gpus import find

GPUS = [Gpu("GPU-aa", 0), Gpu("GPU-bb", 1), Gpu("GPU-cc", 2)]


@pytest.mark.parametrize(
    ("uuid", "environment", "expected"),
    [
        ("cc", {"CUDA_VISIBLE_DEVICES": "0"}, (2, False)),
        ("zz", {}, None),
        (None, {"CUDA_VISIBLE_DEVICES": "2,0", "LOCAL_RANK": "1"}, (0, True)),
        (None, {"CUDA_VISIBLE_DEVICES": "1", "LOCAL_RANK": "5"}, (1, True)),
        (None, {"CUDA_VISIBLE_DEVICES": "GPU-b"}, (1, False)),
        (None, {"SLURM_LOCALID": "2"}, (2, True)),
        (None, {"LOCAL_RANK": "7"}, None),
    ],
)
def test_only_a_uuid_is_more_than_a_guess(uuid, environment, expected):
    gpu = find(GPUS, uuid, environment)
    assert (gpu and (gpu.index, gpu.guessed)) == expected


def changed(counter, age_s=5.0):
    return GpuChange(counter, 8, age_s, age_s)


def stalled(gpus, calls=2):
    world = channel(range(3), backend="nccl")
    states = [state(r, [(world, "all_reduce", 5, {"step": 0})] * calls) for r in range(3)]
    for one in states:
        one.outstanding = {world.key: 1}
    evidence = tuple(GpuReading(rank, gpu) for rank, gpu in enumerate(gpus) if gpu)
    return reported(snapshot(*states, overdue=True, evidence=evidence))


@pytest.mark.parametrize(
    ("odd", "suspects", "bad_nodes"),
    [
        ({"utilisation": 0}, [], []),
        ({"xids": [31]}, [], []),
        ({"xids": [79]}, [(1, 5)], ["n1"]),
        ({"xids": [79], "guessed": True}, [], ["n1"]),
        ({"xids": [109]}, [(1, 5)], ["n1"]),
        ({"xids": [94]}, [], []),
        ({"xids": [94, 63], "ecc_errors": 1}, [], []),
        ({"xids": [94, 95], "ecc_errors": 2}, [(1, 5)], ["n1"]),
        ({"xids": [45, 63, 92, 137, 142, 154]}, [], []),
        ({"xids": list(range(144, 151))}, [], []),
        ({"xids": [149], "needs": "reset"}, [(1, 5)], ["n1"]),
        ({"needs": "reboot"}, [(1, 5)], ["n1"]),
        ({"throttled": ["heat"]}, [], []),
        ({"xids": [109], "fault_age_s": 20.0}, [(1, 5)], ["n1"]),
        ({"xids": [109], "fault_age_s": 3600.0}, [], []),
        ({"lost": True, "fault_age_s": 3600.0}, [(1, 5)], ["n1"]),
        ({"changes": [changed("remap_failed")]}, [(1, 5)], ["n1"]),
        ({"changes": [changed("nvlinks_down")]}, [(1, 5)], ["n1"]),
        ({"changes": [changed("nvlink_failures")]}, [(1, 5)], ["n1"]),
        ({"changes": [changed("remap_pending"), changed("bad_rows")]}, [], []),
        ({"changes": [changed("pcie_lanes_lost"), changed("nvlink_errors")]}, [], []),
        ({"unanswered_s": 40.0}, [], []),
    ],
)
def test_in_a_stall_a_gpu_is_only_blamed_for_a_fault_that_it_reports(odd, suspects, bad_nodes):
    gpus = [Gpu(f"GPU-{r}", r, **{"utilisation": 100, **(odd if r == 1 else {})}) for r in range(3)]
    verdict = stalled(gpus)
    assert verdict.kind == "communication_stall"
    assert (blamed(verdict), verdict.bad_nodes) == (suspects, bad_nodes)


@pytest.mark.parametrize(
    ("xid", "meaning", "advice"),
    [(94, "a contained memory error", "restart the job"), (145, "an NVLink error", "dmesg")],
)
def test_an_xid_that_condemns_no_node_is_still_explained(xid, meaning, advice):
    verdict = stalled([Gpu("GPU-a", 0), Gpu("GPU-b", 1, xids=[xid]), Gpu("GPU-c", 2)])
    assert f"reports Xid {xid} ({meaning})" in "".join(verdict.evidence)
    assert advice in verdict.advice[-1]


def test_the_far_ends_of_a_failed_gpus_links_are_not_blamed():
    gpus = [Gpu("GPU-a", 0, xids=[74]), Gpu("GPU-b", 1, xids=[79]), Gpu("GPU-c", 2, xids=[74])]
    assert blamed(stalled(gpus)) == [(1, 5)]
    assert blamed(stalled([gpus[0], None, None])) == [(0, 5)]
    assert blamed(stalled([Gpu("GPU-a", 0, changes=[changed("nvlinks_down")]), *gpus[1:]])) == [
        (1, 5)
    ]


def test_a_change_that_blames_nobody_is_shown_with_its_age():
    worn = Gpu("GPU-b", 1, changes=[changed("pcie_replays", 7200)])
    assert stalled([None, worn, None]).evidence[-1] == (
        "GPU 1 of n1, rank 1's: has repeated PCIe packets (8) 2 h ago."
    )


@pytest.mark.parametrize(
    ("measure", "values", "expected"),
    [
        ("utilisation", [100, 0, 98, 100], 1),
        ("utilisation", [0, 0, 100], 2),
        ("utilisation", [0, 100], None),
        ("utilisation", [0, 0, 100, 100], None),
        ("utilisation", [0, 35, 70, 100], None),
        ("utilisation", [100, None, 100, 100], None),
        ("power_w", [140, 152, 75, 147], 2),
        ("power_w", [140, 152, 690], 2),
        ("power_w", [112, 140, 152], None),
    ],
)
def test_one_gpu_stands_out_only_from_peers_that_are_alike(measure, values, expected):
    odd = outlier({rank: Gpu("", rank, **{measure: value}) for rank, value in enumerate(values)})
    assert (odd and odd.rank) == expected


def test_the_gpu_that_draws_less_power_is_shown_and_not_blamed():
    watts = enumerate((140.0, 75.0, 152.0))
    verdict = stalled([Gpu(f"GPU-{r}", r, utilisation=100, power_w=w) for r, w in watts])
    assert "GPU 1 of n1, rank 1's: 100% busy, 75 W." in verdict.evidence
    assert "Only rank 1's GPU differs in power: the others show 140-152 W." in verdict.evidence
    assert (verdict.suspects, verdict.bad_nodes) == ([], [])


def test_the_power_cap_in_a_stored_snapshot_is_no_throttling():
    stored = b'{"uuid": "GPU-a", "index": 0, "utilisation": 100, "throttled": ["power cap"]}'
    verdict = stalled([msgspec.json.decode(stored, type=Gpu), None, None])
    assert "GPU use" in "".join(verdict.evidence) and "Throttled" not in "".join(verdict.evidence)


@pytest.mark.parametrize(
    ("clock_mhz", "throttled", "expected"),
    [(900, ["heat"], {1}), (1900, ["heat"], set()), (None, ["heat"], set()), (900, [], set())],
)
def test_a_gpu_is_held_back_only_with_a_reason_and_a_low_clock(clock_mhz, throttled, expected):
    odd = Gpu("GPU-b", 1, clock_mhz=clock_mhz, throttled=throttled)
    evidence = (GpuReading(0, Gpu("GPU-a", 0, clock_mhz=1980)), GpuReading(1, odd))
    assert held_back(snapshot(state(0, []), state(1, []), evidence=evidence)) == expected


def test_the_very_first_collective_has_advice_of_its_own():
    advice = stalled([Gpu("GPU-a", 0), Gpu("GPU-b", 1), Gpu("GPU-a", 0)], calls=1).advice
    assert advice[0].startswith("Ranks 0,2 use one GPU") and "NCCL_P2P_DISABLE=1" in advice[1]
    assert "NCCL_P2P_DISABLE" not in "".join(stalled([None] * 3).advice)


def test_a_relay_merges_similar_ranks_but_not_one_whose_gpu_has_a_fault():
    world = channel(range(3), backend="nccl")
    states = [state(rank, [(world, "all_reduce", 5, {"step": 0})]) for rank in range(3)]
    xids = [[], [79], [31]]  # 31 is an error of the program, and 79 one of the hardware.
    readings = [GpuReading(rank, Gpu(f"GPU-{rank}", rank, xids=xids[rank])) for rank in range(3)]
    separate, [similar] = abridge(states, [], {}, readings)
    assert [one.beat.rank for one in separate] == [1]
    assert [one.beat.rank for one in similar.ranks] == [0, 2]
