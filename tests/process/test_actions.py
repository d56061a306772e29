"""Restarting a hung job, and sending notifications about it."""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jobs import KILL, QUICK, ROOT, WAIT_LIMIT_S, WORLD, torchrun, until

from hangwatch.runtime import settings

RESTART = [*QUICK, "--on-hang=restart"]
HANGS = """\
import os, time, hangwatch
print("run", flush=True)
for _ in range(5):
    hangwatch.step()
time.sleep(999)  # <!channel> & ``` @here
"""


def test_a_fault_that_recurs_is_restarted_up_to_the_limit(job):
    assert job.write(HANGS).start(options=[*RESTART, "--max-restarts=2"]).wait() == 124
    assert (job.stdout, len(job.incidents())) == ("run\n" * 3, 3)
    assert sum("begins again at step 0" in line for line in job.said) == 2
    assert job.said[-1].endswith("the job has hung 3 times, and --max-restarts is 2")


@pytest.mark.parametrize(("resume", "warnings"), [("saved.pt", 0), ("pretrained.pt", 1)])
def test_only_a_checkpoint_of_the_last_run_counts_as_resuming(job, resume, warnings):
    job.write(
        f"""\
        import os, time, torch, hangwatch
        again = os.path.exists("saved.pt")
        torch.save({{}}, "pretrained.pt")
        os.utime("pretrained.pt", (0, 0))
        torch.load("{resume}" if again else "pretrained.pt")
        for _ in range(5):
            hangwatch.step()
        torch.save({{}}, "saved.pt")
        time.sleep(0 if again else 999)
        """
    )
    assert job.start(options=RESTART).wait() == 0
    assert sum("begins again at step 0" in line for line in job.said) == warnings


def test_a_job_that_dies_with_an_incident_open_is_restarted(job):
    job.write(
        WORLD,
        """\
        train()
        if not os.path.exists("out/incident-0001.json"):
            if rank == 1:
                dist.barrier()
            dist.all_reduce(torch.ones(1), async_op=True)
            while not os.path.exists("out/incident-0001.json"):
                time.sleep(0.05)
            os._exit(1)
        dist.destroy_process_group()
        """,
    )
    assert job.start(torchrun(2), ["--on-hang=restart"]).wait() == 0
    assert "hangwatch: restart 1 of 3" in job.said


def test_a_crash_is_not_restarted(job):
    job.write("print('run'); raise SystemExit(3)")
    assert (job.start(options=RESTART).wait(), job.stdout) == (3, "run\n")


def test_a_job_that_is_told_to_stop_during_the_kill_is_not_restarted(job):
    job.write("import signal; signal.signal(15, lambda *_: print('told', flush=True))\n", HANGS)
    job.start(options=RESTART).printed("told")
    job.process.terminate()
    assert (job.wait(), job.stdout.count("run")) == (124, 1)


@pytest.fixture
def webhook():
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.headers["Content-Type"], json.loads(body)))
            if self.path.endswith("slow"):
                server.released.wait()
            self.send_response(404 if self.path.endswith("gone") else 200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/T0KEN/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def test_the_command_and_the_webhook_get_the_incident(job, webhook):
    options = [
        *KILL,
        "--notify-command=cat > got.new; mv got.new got",
        f"--notify-url={webhook.url}",
    ]
    assert job.write(HANGS).start(options=options).wait() == 124
    until(lambda: webhook.posts and (job.folder / "got").exists())
    [incident], [(content_type, body)] = job.incidents(), webhook.posts
    got = json.loads((job.folder / "got").read_text())
    assert (got["headline"], got["suspects"]) == (incident["headline"], incident["suspects"])
    assert (content_type, list(body)) == ("application/json", ["text"])
    assert body["text"].startswith("hangwatch: HANG in train, step 5: rank 0 is stuck")
    assert "&lt;!channel&gt; &amp;" in body["text"] and "@here" not in body["text"]
    assert body["text"].count("```") == 2


def test_notifications_that_never_finish_hold_up_neither_the_kill_nor_the_exit(job, webhook):
    command = "--notify-command=echo $$ > pid; sleep 999"
    options = [*KILL, command, f"--notify-url={webhook.url}slow"]
    job.write(HANGS).start(options=options, stderr=subprocess.PIPE)
    job.process.communicate(timeout=WAIT_LIMIT_S)  # Nor do they keep the job's stderr open.
    until(lambda: webhook.posts and (job.folder / "pid").exists())
    assert job.process.returncode == 124
    assert int(until((job.folder / "pid").read_text)) in job.processes()


def test_a_notification_that_fails_is_one_line_without_the_url(job, webhook):
    job.env["HANGWATCH_NOTIFY_URL"] = f"{webhook.url}gone"
    job.write(HANGS).start(options=[*QUICK, "--notify-command=exit 9"])
    job.until(lambda: "status 9" in job.stderr and "answered 404" in job.stderr)
    assert "T0KEN" not in job.stderr


def test_the_mail_recipe(job):
    file = ROOT / "configs/slurm-requeue.toml"
    command = settings.load({"config": file}, {}).notify_command
    job.write('#!/bin/sh\n{ echo "$@"; cat; } > draft; mv draft letter\n', name="bin/mail")
    (job.folder / "bin/mail").chmod(0o755)
    job.env |= {"PATH": f"{job.folder}/bin:{job.env['PATH']}", "USER": "me"}
    job.write(HANGS).start(options=[*QUICK, f"--notify-command={command}"])
    job.until((job.folder / "letter").exists)
    envelope, headline, *_ = (job.folder / "letter").read_text().splitlines()
    assert envelope.endswith(" me") and headline == job.until(lambda: job.said)[0]


def test_a_hangup_that_is_ignored_does_not_cancel_a_restart(job):
    options = [*RESTART, "--max-restarts=1"]
    job.write(HANGS).launch(["nohup", "hangwatch", "run", *options, "python", "train.py"])
    job.printed("run")
    job.process.send_signal(signal.SIGHUP)
    assert (job.wait(), job.stdout) == (124, "run\n" * 2)
