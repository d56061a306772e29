"""Removing the run folders that earlier jobs left behind."""

import os

from hangwatch.runtime.rundir import RunDir


def test_only_folders_that_nobody_claims_are_swept(tmp_path):
    folders = [RunDir(tmp_path / f"hangwatch-{os.getuid()}-{name}") for name in "abc"]
    for folder in folders:
        folder.path.mkdir()
        (folder.path / "plan.json").touch()
    for folder in folders[:2]:
        os.utime(folder.path / "plan.json", (0, 0))
    [claim] = folders[0].claim()
    folders[2].remove_abandoned_siblings()
    os.close(claim)
    assert [folder.path.exists() for folder in folders] == [True, False, True]
