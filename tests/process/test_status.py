"""Looking into a running job: status, dump, the metrics and the page."""

import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from commands import SOLO, dump_shows, hangwatch, rows, status_when
from jobs import ROOT, WAIT_LIMIT_S, WORLD, free_port, needs, torchrun, until

from hangwatch.client import local
from hangwatch.transport import wire

# Rank 1 sticks while the file `hang` exists.
STEERED = """\
def load():
    while rank == 1 and os.path.exists("hang"): time.sleep(0.5)  # here
    time.sleep(0.05)
"""


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=WAIT_LIMIT_S) as answer:
        return answer.read().decode()


def test_a_job_is_followed_from_health_to_a_hang_and_back(job):
    needs("promtool")
    loop = "for _ in range(10**6):\n    load()\n    train(1)\n"
    port = free_port()
    job.env |= {"NCCL_DEBUG": "WARN", "API_TOKEN": "hunter2"}
    job.write(WORLD, STEERED, loop).start(torchrun(3), ["--timeout=train=15s", f"--metrics={port}"])
    well = status_when(job, lambda s: s["state"] == "running" and s["worlds"][0]["step_s"])
    assert (well["job"], well["script"]) == (str(job.process.pid), "train.py")
    assert "hangwatch_hung 0.0" in scrape(port)

    (job.folder / "hang").touch()
    quiet = status_when(
        job, lambda s: rows(s)[0][0] in ("awaited", "suspect") and len(rows(s)) == 2
    )
    odd, usual = quiet["worlds"][0]["rows"]
    assert (odd["ranks"], usual["ranks"], usual["state"]) == ([1], [0, 2], "waiting")
    assert usual["call"] == "all_reduce"
    assert usual["call_number"][0] == odd["call_number"][0] + 1 == odd["step"][0] + 1

    job.verdict()
    shown = hangwatch(job, "status", str(job.process.pid)).stdout
    assert "HUNG: rank 1 is stuck" in shown and f"at train.py:{job.line()} in load" in shown
    assert "Report: out/incident-0001.txt" in shown
    merged = rf"\|- rank 1 .*train.py:{job.line()} load.*\n.*`- ranks 0,2 .*all_reduce +waiting"
    dump_shows(job, merged)

    metrics = scrape(port)
    assert 'hangwatch_incidents_open{kind="lagging_rank"} 1.0' in metrics
    assert 'hangwatch_ranks{state="waiting"} 2.0' in metrics
    assert float(re.search(r"^hangwatch_stall_age_seconds (.*)", metrics, re.MULTILINE)[1]) >= 14
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    for name in re.findall(r"hangwatch_\w+", (ROOT / "configs/alerts.yml").read_text()):
        assert f"\n{name}" in metrics
    assert f"0100007F:{port:04X}" in Path("/proc/net/tcp").read_text()  # on loopback alone

    (job.folder / "hang").unlink()
    again = status_when(job, lambda s: s["state"] == "running")
    assert again["incidents"][0]["resolved"] and again["worlds"][0]["step"] > odd["step"][0]
    page = job.folder / "out/incident-0001.html"
    job.until(page.exists)
    assert "NCCL_DEBUG" in page.read_text()
    assert not any("hunter2" in path.read_text() for path in job.folder.glob("out/[!.]*"))


def test_a_suspension_and_an_earlier_hang_are_told_from_a_present_one(job):
    job.write(SOLO, "time.sleep(999)\n", name="once.py").write(SOLO)
    script = "[ -e again ] || { touch again end; python once.py; }; rm -f end; python train.py"
    job.start(["sh", "-c", script], ["--timeout=startup=8s", "--timeout=train=off"])
    status_when(job, lambda s: s["state"] == "hung")
    os.kill(int(job.stdout), signal.SIGKILL)
    status = status_when(job, lambda s: s["state"] == "running")
    assert not any(notice["open"] for notice in status["incidents"]) and status["incidents"]
    os.killpg(job.process.pid, signal.SIGSTOP)
    status_when(job, lambda s: s["state"] == "suspended")
    os.killpg(job.process.pid, signal.SIGCONT)
    status_when(job, lambda s: s["state"] == "running")


def test_the_alert_rules_fire_when_they_should():
    needs("promtool")
    subprocess.run(["promtool", "check", "rules", ROOT / "configs/alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/support/alerts.yml"], check=True)


def test_a_healthy_job_is_found_by_itself_and_has_a_page(job):
    job.write(SOLO, name="训练\x1b[31m.py").start(["python", "训练\x1b[31m.py"], [])
    rank = int(job.until(lambda: job.stdout.endswith("\n") and job.stdout))
    assert status_when(job, lambda s: s["worlds"][0]["step"] > 9, str(rank))
    title = f"job {job.process.pid} on "
    listing = job.until(lambda: re.search(f"{title}.*训练.*", hangwatch(job, "status").stdout))
    assert "\\x1b[31m.py" in listing[0] and "\x1b" not in listing.string
    job.until(lambda: "libc" in hangwatch(job, "dump", "--native", "out").stdout, "C frames")
    assert hangwatch(job, "report", "out", "--html").stdout == "out/job.html\n"

    (job.folder / "end").touch()
    job.assert_healthy()
    gone = hangwatch(job, "status", "out")
    assert (gone.returncode, gone.stdout) == (125, "") and "that job ended at" in gone.stderr
    assert hangwatch(job, "--out=pages", "report", "out", "--html").stdout == "pages/job.html\n"
    record = json.loads((job.folder / "out/job.json").read_text())
    assert record["ended"] and record["points"] and record["steps"] >= record["points"][-1][0]


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        (["status", "nowhere"], "is no folder and no job's id"),
        (["status", "~nobody-at-all/" + "x" * 300], "is no folder and no job's id"),
        (["dump", "."], "holds no job's record"),
        (["status", str(os.getpid())], "hangwatch attach"),
        (["report", ".", "--html"], "only with --out"),
        (["--metrics=http", "run", "true"], "write PORT"),
    ],
    ids=["no folder", "no path", "no record", "not watched", "no page", "no port"],
)
def test_what_is_no_job_gets_one_line(job, args, remedy):
    done = hangwatch(job, *args)
    assert done.returncode == 125 and done.stdout == "" and remedy in done.stderr
    assert done.stderr.count("\n") == 1


def test_watch_redraws_a_real_terminal_and_leaves_it_as_it_was(job):
    needs("tmux")
    job.write(SOLO).start(options=[])
    status_when(job, lambda s: s["worlds"][0]["step"])

    def tmux(*args):
        command = ["tmux", "-S", job.folder / "tmux", "-f", os.devnull, *args]
        return subprocess.check_output(command, cwd=job.folder, env=job.env, text=True)

    def step_shown():
        found = re.findall(r"RUNNING: step (\d+)", tmux("capture-pane", "-p"))
        assert len(found) <= 1
        return int(found[0]) if found else 0

    script = "NO_COLOR=1 hangwatch status --watch out; echo left with $?; exec sleep 999"
    tmux("new-session", "-d", "-x80", "-y24", "sh", "-c", f"PATH={job.env['PATH']!r}; {script}")
    first = until(step_shown)
    until(lambda: step_shown() > first)
    assert tmux("display", "-p", "#{alternate_on}") == "1\n"
    assert "\x1b" not in tmux("capture-pane", "-p", "-e")
    (job.folder / "end").touch()
    until(lambda: "left with 0" in tmux("capture-pane", "-p"))
    assert tmux("display", "-p", "#{alternate_on} #{cursor_flag}") == "0 1\n"
    assert "the job has ended" in tmux("capture-pane", "-p")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("hangwatch stat", "status"),
        ("hangwatch --on-hang req", "requeue"),
        ("hangwatch dump --n", "--native"),
        ("hangwatch demo lo", "loader"),
    ],
)
def test_bash_completes(job, typed, offered):
    script = (
        'eval "$(_HANGWATCH_COMPLETE=bash_source hangwatch)"; '
        f"COMP_WORDS=({typed}); COMP_CWORD={len(typed.split()) - 1}; "
        '_hangwatch_completion hangwatch; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash", "-c", script], env=job.env, text=True) == f"{offered}\n"


def test_dumps_in_a_row_hide_no_checkpoints_bytes(job):
    job.write(
        """\
        import os, time, hangwatch
        with hangwatch.phase("checkpoint"), open(os.devnull, "wb", buffering=0) as file:
            print("saving", flush=True)
            while not os.path.exists("end"):
                file.write(bytes(2**16))
                time.sleep(0.05)
        """
    ).start(options=["--timeout=checkpoint=6s", "--on-hang=kill"]).printed("saving")
    [watched] = job.until(lambda: [j for j in local.jobs() if j.plan.owner == job.process.pid])
    began = watched.ask(wire.Query("status")).status.running_s
    while watched.ask(wire.Query("status")).status.running_s < began + 9:
        watched.ask(wire.Query("stacks"))
    (job.folder / "end").touch()
    job.assert_healthy()
