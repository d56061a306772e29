"""Real jobs that depend on what an earlier version wrote, or on the calls that it makes."""

import json
import os
import subprocess
import sys
from pathlib import Path

from golden_files import RELEASED
from jobs import KILL, summary

import hangwatch

HANGS = """\
import time, hangwatch
hangwatch.step()
time.sleep(999)  # here
"""


def field_paths(value, path=""):
    """Return the path of every field in a JSON value, such as `.jobs.worlds.size`."""
    if isinstance(value, list):
        return {found for item in value for found in field_paths(item, path)}
    fields = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(field_paths(item, f"{path}.{name}") for name, item in fields))


def test_a_queued_batch_script_runs_with_its_settings(job):
    wrapped = (RELEASED / "wrapped.sbatch").read_text()
    installation = str(Path(hangwatch.__file__).parents[1])
    wrapped = wrapped.replace("/venv/lib/python3.11/site-packages", installation)
    job.write(wrapped.replace("/venv/bin/python3", sys.executable), name="wrapped.sbatch")
    job.write(HANGS).launch(["bash", "wrapped.sbatch", "an argument"])
    job.until(lambda: job.said, "a line from hangwatch")
    assert "unwatched" not in job.stderr
    assert (job.wait(), job.stdout) == (124, "started with an argument\n")
    [path] = job.folder.glob("hangwatch-logs/*/incident-*.json")
    incident = json.loads(path.read_text())
    assert summary(incident) == ("all_stalled", "train", [(0, job.line())])
    assert "the timeout is 2 s" in incident["evidence"][-1]


def test_status_has_every_field_that_it_had(job):
    job.write(HANGS).start().verdict()
    command = ["hangwatch", "status", "--json", "out"]
    new = json.loads(subprocess.check_output(command, cwd=job.folder, env=job.env))
    old = json.loads((RELEASED / "status.json").read_bytes())
    assert field_paths(old) - field_paths(new) == set()
    assert (new["format"], new["jobs"][0]["state"]) == (1, "hung")


def test_the_agent_has_the_functions_that_another_version_calls(job):
    """With -S nothing loads the agent, so the script does it, in the way of `sitecustomize`."""
    job.write(
        """\
        import importlib.util, os, sys, time
        assert "_hangwatch_agent" not in sys.modules
        folder = os.path.dirname(os.environ["_HANGWATCH_SITE"])
        spec = importlib.util.spec_from_file_location(
            "_hangwatch_agent", f"{folder}/__init__.py", submodule_search_locations=[folder]
        )
        agent = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(agent)
        agent.install()
        agent.claim()
        for _ in range(3):
            agent.step()
        agent.enter_phase("eval", 2)
        agent.leave_phase(agent.enter_phase("checkpoint", None))
        time.sleep(999)  # here
        """
    ).start(["python", "-S", "train.py"], KILL)
    incident = job.verdict()
    assert summary(incident) == ("all_stalled", "eval", [(0, job.line())])
    assert incident["step"] == 3
    assert "the timeout is 2 s" in incident["evidence"][-1]


def test_a_rank_finds_its_job_by_a_released_job_variable(job):
    """The variable names the run folder and the host, which are replaced with the test's own."""
    head, _, rest = (RELEASED / "job-variable.txt").read_text().strip().partition(".")
    _, _, _, *others = bytes.fromhex(head).decode().split("\0")
    run_dir, host = job.folder / "run", os.uname().nodename
    run_dir.mkdir(0o700)
    head = "\0".join([str(run_dir), host, host.partition(".")[0], *others]).encode().hex()
    site = str(Path(hangwatch.__file__).with_name("agent") / "site")
    job.env |= {"_HANGWATCH_JOB": f"{head}.{rest}", "_HANGWATCH_SITE": site, "PYTHONPATH": site}
    job.env |= {"RANK": "0", "WORLD_SIZE": "1"}
    job.write("import os\nprint(*os.listdir('run'))\n")
    assert job.launch(["python", "train.py"]).wait() == 0
    assert ".journal" in job.stdout, job.stderr
