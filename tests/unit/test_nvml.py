"""Which GPU belongs to a rank, and when a reading makes a rank a suspect."""

import pytest
from states import blamed, channel, reported, snapshot, state

from hangwatch.model import Gpu, GpuReading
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
    ],
)
def test_in_a_stall_a_gpu_is_only_blamed_for_a_fault_that_it_reports(odd, suspects, bad_nodes):
    gpus = [Gpu(f"GPU-{r}", r, **{"utilisation": 100, **(odd if r == 1 else {})}) for r in range(3)]
    verdict = stalled(gpus)
    assert verdict.kind == "communication_stall"
    assert (blamed(verdict), verdict.bad_nodes) == (suspects, bad_nodes)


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
