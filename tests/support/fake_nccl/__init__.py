"""A stand-in for CUDA and NCCL, for real processes on the CPU. README.md lists its traits."""

import os
import subprocess
import sysconfig
from pathlib import Path

TORCH_RELEASE = (2, 13)


def build(folder):
    """Build the stand-in in `folder`, and return the variables that make a job use it."""
    source = Path(__file__).resolve().parent
    # In a folder of this name, the stand-in's Python never counts as the user's code.
    site = Path(folder) / "site-packages"
    site.mkdir(parents=True)
    (site / "_fake_nccl").symlink_to(source)
    (site / "sitecustomize.py").symlink_to(source / "activation.py")
    for library, *inputs in (
        ("libcuda.so.1", source / "driver.c"),
        ("libnccl.so.2", source / "nccl.c", site / "libcuda.so.1"),
        ("frameless.so", source / "frameless.c", f"-I{sysconfig.get_path('include')}"),
    ):
        options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *options, "-o", site / library, *inputs], check=True)
    return {"PYTHONPATH": os.fspath(site)}
