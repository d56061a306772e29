"""A wrapped batch script on a node where hangwatch is not installed."""

import subprocess
import sys

from hangwatch.launch.slurm import script
from hangwatch.model.settings import Settings


def test_a_node_without_hangwatch_runs_the_script_unwatched(tmp_path):
    copy = script.wrap(b'#!/bin/sh -e\necho "$1"\n(exit 7)\necho no\n', "a.sh", Settings())
    (tmp_path / "copy").write_bytes(copy.replace(sys.executable.encode(), b"/no/python"))
    done = subprocess.run(["bash", tmp_path / "copy", "a b"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "a b\n") and "runs unwatched" in done.stderr
