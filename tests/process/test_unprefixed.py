"""Jobs that are started without a prefix, in an environment from `hangwatch env`."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from commands import hangwatch, status_when
from jobs import QUICK, TRAINING, Job, blamed, forked, free_port, summary, torchrun, until

STEPS = "import os, time, hangwatch\nhangwatch.step()\nhangwatch.step()\n"
AGENT = "import sys; print(sorted(m for m in sys.modules if m.startswith('_hangwatch')))"


def exports(job, *flags):
    """Return the variables that `hangwatch FLAGS env` prints."""
    done = hangwatch(job, *flags, "env")
    assert (done.returncode, done.stderr) == (0, "")
    lines = [shlex.split(line) for line in done.stdout.splitlines()]
    assert {word for word, _ in lines} == {"export"}
    return dict(assignment.split("=", 1) for _, assignment in lines)


def two_ranks():
    return {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def finished(job):
    """Wait until the job's helpers have ended too, and return its exit status."""
    status = job.wait()
    until(lambda: not job.processes(), "the helpers' end")
    return status


def incidents(job):
    paths = job.folder.glob("hangwatch-logs/*/incident-*.json")
    return [json.loads(path.read_text()) for path in paths]


@pytest.fixture
def other(tmp_path):
    """A second job, in a folder of its own."""
    (tmp_path / "other").mkdir()
    other = Job(tmp_path / "other")
    yield other
    other.end()


def test_two_jobs_at_once_get_their_own_verdicts_and_ends(job, other):
    shared = exports(job, *QUICK)
    job.env |= shared | {"HANG": "1", "HANGWATCH_ON_HANG": "kill"}
    other.env |= shared
    other.write(TRAINING.replace("train()\nif", "train()\nif rank == 0: dist.barrier()  # odd\nif"))
    other.launch(forked(3)).until(lambda: "Full report" in other.stderr, "a verdict")
    job.write(TRAINING).launch(torchrun(2))
    assert finished(job) == 124
    assert list(map(summary, incidents(job))) == [("lagging_rank", "train", [(1, job.line())])]
    assert job.said[-1].startswith("hangwatch: ended the hung job")
    [mismatch] = incidents(other)
    assert (mismatch["kind"], blamed(mismatch)) == ("collective_mismatch", [(0, other.line("odd"))])
    [folder] = other.folder.glob("hangwatch-logs/*")
    [status] = json.loads(hangwatch(other, "status", str(folder), "--json").stdout)["jobs"]
    assert other.process.poll() is None and len(status["worlds"]) == 1


def test_ranks_started_by_hand_share_one_job_and_are_not_blamed_for_being_stopped(job):
    job.env |= exports(job, "--timeout=off") | two_ranks()
    job.write(
        "import signal, sys\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n",
        STEPS,
        "print(os.environ['_HANGWATCH_RUN_DIR'], flush=True)\n",
        "while True: time.sleep(0.1), hangwatch.step()\n",
    )
    job.launch(["sh", "-c", "for r in 0 1; do RANK=$r python train.py & done; wait"])
    job.until(lambda: job.stdout.count("\n") == 2 and job.find_helper("node.relay"), "both ranks")
    [run_dir] = set(job.stdout.split())
    os.killpg(job.process.pid, signal.SIGINT)
    finished(job)
    assert not os.path.exists(run_dir) and not (job.folder / "hangwatch-logs").exists()


@pytest.mark.parametrize("prefixed", [True, False])
def test_sigterm_to_a_stalled_job_leaves_where_it_stood(job, prefixed):
    job.write(STEPS, "time.sleep(999)  # here\n")
    if prefixed:
        job.start(options=[])
    else:
        job.env |= exports(job, "--out=out")
        job.launch(torchrun(1))
    status_when(
        job, lambda status: status["worlds"][0]["step"] and status["worlds"][0]["stall_s"] > 4
    )
    job.process.terminate()
    assert (job.wait(), job.incidents()) == (-signal.SIGTERM if prefixed else 1, [])
    assert job.said == ["hangwatch: the job was told to stop. Where its ranks stood:"]
    assert f"train.py:{job.line()}" in (job.folder / "out/standing-0001.txt").read_text()


def test_a_process_that_is_no_rank_starts_nothing(job):
    job.env |= exports(job) | two_ranks() | {"RANK": "0"}
    state = "print(len(os.listdir('/proc/self/task')), '_HANGWATCH_JOB' in os.environ)"
    script = f"""
        python -c "import os, sys; {state}; print(type(sys.exit) is type(len))"
        env -u RANK python -c "import os, hangwatch; {state}"
        printf '%s\\n' "import os, hangwatch; hangwatch.step()" "{state}" | python -qi 2>/dev/null
    """
    assert job.launch(["sh", "-c", script]).wait() == 0 and not job.processes()
    lines = ["1 False", "True", "1 False", "1 False"]
    assert (job.stdout.splitlines(), job.stderr) == (lines, "")


def test_a_lone_script_is_watched_from_its_first_step_despite_a_bad_site_file(job):
    job.write("on_hang = 'kil'", name="site.toml")
    job.write("on_hang = 'kill'\ntimeout = 2\n", name="home/.config/hangwatch/config.toml")
    job.env["HANGWATCH_SITE_CONFIG"] = "site.toml"
    job.env |= exports(job, f"--report-group={os.getgid()}")
    job.write(STEPS, "time.sleep(999)  # here\n").launch(["python", "train.py"])
    assert finished(job) == -signal.SIGTERM
    assert list(map(blamed, incidents(job))) == [[(0, job.line())]]
    assert {path.stat().st_mode & 0o777 for path in job.folder.glob("hangwatch-logs/*/*")} == {
        0o640
    }
    [line] = [line for line in job.said if "site" in line.split(".toml")[0]]
    assert "ignored: site.toml: on_hang: 'kil' is no action" in line


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"_HANGWATCH_INTERPRETER": "/gone/python"}, "cannot run /gone/python"),
        ({"_HANGWATCH_INTERPRETER_PYTHONHOME": "/gone"}, "unwatched: "),
        ({"HANGWATCH_TIMEOUT": "soon"}, "HANGWATCH_TIMEOUT: 'soon' is no duration"),
    ],
)
def test_a_broken_installation_costs_one_line(job, variables, cause):
    job.env |= exports(job) | variables | two_ranks()
    job.write(STEPS, "print('done')")
    job.launch(["sh", "-c", "for r in 0 1; do RANK=$r python train.py; done"])
    assert (finished(job), job.stdout) == (0, "done\ndone\n")
    [line] = job.stderr.splitlines()
    assert line.startswith("hangwatch: this job runs unwatched") and cause in line


def test_disable_turns_off_the_variables_the_prefix_and_start(job):
    job.env |= exports(job) | {"HANGWATCH_DISABLE": "1", "HANGWATCH_TIMEOUT": "soon"}
    job.write("import hangwatch\nhangwatch.start()\nhangwatch.step()\n", AGENT, "\nsys.exit(3)")
    for prefix in ([], ["hangwatch", "run", "--out=out", "--"]):
        assert job.launch([*prefix, "python", "train.py"]).wait() == 3
        assert (job.stdout, job.stderr, job.processes()) == ("[]\n", "", [])
        job.process.stdin.close()
    assert not (job.folder / "out").exists()


def test_a_shell_gets_the_flags_but_no_secret(job):
    job.env |= {"HANGWATCH_SECRET": "hush", "HANGWATCH_NOTIFY_COMMAND": "hush", "PYTHONPATH": "a b"}
    flags = "--notify-url http://hush.invalid --out '$(x) y' --timeout data=10m --timeout 90"
    script = f'for _ in 1 2; do eval "$(hangwatch {flags} env | tee -a printed)"; done; env'
    done = subprocess.run(
        ["sh", "-c", script], cwd=job.folder, env=job.env, capture_output=True, text=True
    )
    found = dict(line.partition("=")[::2] for line in done.stdout.splitlines())
    assert found["HANGWATCH_OUT"] == str(job.folder / "$(x) y")
    assert found["HANGWATCH_TIMEOUT"] == "data=600.0,default=90.0"
    assert found["PYTHONPATH"].split(":")[1:] == ["a b"]
    assert "hush" not in (job.folder / "printed").read_text() + done.stderr
    assert "set HANGWATCH_NOTIFY_URL yourself" in done.stderr


SUBMITIT = """\
import submitit

def train():
    import time, hangwatch
    hangwatch.step(), hangwatch.step()
    time.sleep(999)  # here

executor = submitit.LocalExecutor("submitted")
executor.update_parameters(timeout_min=60)
executor.submit(train)
"""


def test_a_task_of_submitit_is_watched_after_its_script_has_exited(job):
    job.env |= exports(job, "--timeout=2s", "--on-hang=kill")
    assert finished(job.write(SUBMITIT).launch(["python", "train.py"])) == 0
    [incident] = incidents(job)
    [suspect] = incident["suspects"]
    assert (suspect["file"], suspect["line"]) == (str(job.folder / "train.py"), job.line())
    assert "hangwatch: HANG" in next(job.folder.glob("submitted/*_0_log.err")).read_text()
