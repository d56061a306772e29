"""The prefix does not show: a program prints the same, and ends the same, as it does alone.

To cover another way in which it could show, add a program to `programs.py`.
"""

import signal
import subprocess
import textwrap

import pytest
from jobs import Job, blamed, needs, skip_or_fail, training_python
from programs import COMPILED, PLAIN, SHELL

# The programs share one prefix, since each prefix starts two helpers.
EACH_PLAIN = """
    mkdir lib; touch lib/library.py
    yes | $PREFIX sh -c 'for file in *.py; do echo $file; python $file "a b" 2>&1; echo $?; done'
"""
CASES = {
    **{name: (script, {}) for name, script in SHELL.items()},
    "plain Python": (EACH_PLAIN, PLAIN),
    "torch.compile": (f"$PREFIX {training_python()} train.py", {"train": COMPILED}),
}


def outcome(folder, prefix, script, programs):
    folder.mkdir()
    job = Job(folder)
    job.env["PREFIX"] = prefix
    job.env.pop("PYTHONPATH", None)
    for name, source in programs.items():
        job.write(source, name=f"{name}.py")
    try:
        status = job.launch(["bash", "-c", textwrap.dedent(script)]).wait()
    finally:
        job.end()
    assert "Traceback" not in job.stderr
    assert "python" not in script or "nothing was watched" not in job.stderr
    return status, job.stdout.replace(str(folder), "FOLDER").splitlines()


@pytest.mark.parametrize("case", CASES)
def test_with_and_without(tmp_path, case):
    alone = outcome(tmp_path / "alone", "", *CASES[case])
    assert alone[1]
    assert outcome(tmp_path / "watched", "hangwatch run --", *CASES[case]) == alone


def test_as_the_first_process_of_a_container_the_wrapper_exits_as_a_shell_would(job):
    needs("unshare")
    job.enter = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*job.enter, "true"], capture_output=True).returncode:
        skip_or_fail("the right to make namespaces")
    assert job.start(["sh", "-c", "kill $$"]).wait() == 128 + signal.SIGTERM


def test_the_inner_of_two_prefixes_holds_and_says_so(job):
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(999)  # here\n")
    inner = ["hangwatch", "run", "--out=out", "--timeout=train=1s", "--on-hang=kill", "--"]
    assert job.start([*inner, "python", "train.py"], ["--timeout=1h"]).wait() == 124
    assert "only the inner one's settings hold" in job.said[0]
    assert "the outer one's --timeout;" in job.said[0]
    assert [blamed(incident) for incident in job.incidents()] == [[(0, job.line())]]
