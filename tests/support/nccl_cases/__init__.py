"""Programs for GPUs, each with the verdict that it must get.

The process tier runs them on the stand-in for NCCL, and the GPU tier on the real one.
"""

from .faults import FAULTS
from .healthy import HEALTHY

CASES = FAULTS | HEALTHY
