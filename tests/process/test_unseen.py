"""Real jobs whose work hangwatch cannot see."""

import pytest

LOOP = """\
import os, subprocess, sys, threading, time
def loop():
    while not os.path.exists("stop"):
        time.sleep(0.1)
"""


@pytest.mark.parametrize(
    "start",
    [
        'loop() if sys.argv[1:] else subprocess.run([sys.executable, __file__, "child"])',
        "thread = threading.Thread(target=loop); thread.start(); thread.join()",
    ],
    ids=["child", "thread"],
)
def test_a_light_loop_has_no_deadline_and_is_not_called_healthy(job, start):
    del job.env["HANGWATCH_QUIET"]
    job.write(LOOP, start).start(options=["--debug", "--on-hang=kill"])

    def is_exempt():
        logs = job.folder.glob("out/debug-coordinator-*.log")
        return any("its steps cannot be seen" in log.read_text() for log in logs)

    job.until(is_exempt, "the deadline to be lifted")
    (job.folder / "stop").touch()
    assert (job.wait(), job.incidents()) == (0, [])
    assert job.said[-1].startswith("hangwatch: summary: no training was seen in ")
