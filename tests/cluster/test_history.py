"""A folder of records that has stopped answering never holds up the job."""

import os
import subprocess
import sys

from jobs import KILL, ROOT, WAIT_LIMIT_S, give_mounts, skip_or_fail, until


def test_a_hang_is_reported_and_ended_although_the_state_folder_has_stalled(job):
    if not os.path.exists("/dev/fuse"):
        skip_or_fail("/dev/fuse")
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(999)\n")
    job.write("data", name="files/stall.bin")
    (job.folder / "state").mkdir()
    job.env["XDG_STATE_HOME"] = str(job.folder / "state")
    # Not even SIGKILL frees a thread whose request this file system has taken.
    give_mounts(
        job,
        f"{sys.executable} {ROOT}/tests/support/stalling_fuse.py files state asked 2>/dev/null",
        "{ cat state/stall.bin 2>/dev/null & }",
        "until [ -s asked ]; do sleep 0.1; done",
    )
    job.start(options=KILL, stderr=subprocess.PIPE)
    asked = job.folder / "asked"
    until(lambda: len(set(asked.read_text().split())) > 1 if asked.exists() else False, "a write")
    # This returns only once every process has closed the job's stderr.
    _, said = job.process.communicate(timeout=WAIT_LIMIT_S)
    assert (job.wait(), len(job.incidents())) == (124, 1) and b"ended the hung job" in said
