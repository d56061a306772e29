"""The programs for GPUs, on the stand-in for NCCL. The GPU tier runs them on the real one."""

import pytest
from jobs import on_nccl
from nccl_cases import CASES


@on_nccl
@pytest.mark.parametrize("name", CASES)
def test_the_verdict(job, name):
    CASES[name].check(job)
