"""The files in tests/released, which an earlier version wrote, can still be read in full."""

import html
import json
import shutil

import golden_cases
import msgspec
import pytest
from click.testing import CliRunner
from golden_files import RELEASED, without_additions

from hangwatch.agent.discovery import JobDescription
from hangwatch.cli import cli
from hangwatch.launch.slurm import script
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.model.status import Status
from hangwatch.report import loading
from hangwatch.transport import wire

JOB = RELEASED / "job"
INCIDENT = json.loads((JOB / "incident-0001.json").read_bytes())
SENTENCES = [
    INCIDENT["headline"][1:],  # The page capitalises it.
    *(line for field in ("evidence", "unknown", "advice", "notes") for line in INCIDENT[field]),
]
MESSAGES = json.loads((RELEASED / "messages.json").read_bytes())
# A message is an array, so only the names of its values show that two fields have changed places.
MESSAGE_FIELDS = {
    "Hello": {"node": "n2/41"},
    "Bye": {"node": "n2/41"},
    "Heartbeat": {
        "node": "n2/41",
        "name": "n2",
        "interrupted": True,
        "paused": False,
        "last": True,
        "failed": False,
        "own_log": True,
        "sent_at": 13.5,
        "clock_s": 14.5,
        "serial": 9,
        "quiet": False,
        "reports_to_head": True,
        "head": None,
    },
    "Pulse": {"serial": 9, "moved": (1, 2, 4), "quiet": True, "step": 5, "phase": "train"},
    "States": {"node": "n2/41", "request_id": 3},
    "Ack": {
        "policy": wire.SendPolicy(
            heartbeat_s=4.0, stride=2, quiet_s=0.7, extra_timeout_s=5.0, keepalive_s=3.0
        ),
        "resend": True,
    },
    "Ask": {
        "request_id": 3,
        "ids": ["a", "b"],
        "stacks": True,
        "calls": 64,
        "full_ids": ["a"],
        "native": False,
        "for_user": True,
    },
    "Forget": {"ids": ["a"]},
    "Say": {"line": "the hang is resolved"},
    "Kill": {"reason": "a hang", "step": 5, "bad_nodes": ["n2"], "acts_for_job": True},
    "Dismiss": {},
    "Look": {"topic": "native stacks"},
    "Sight": {},
}


def hangwatch(*args):
    result = CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_report_prints_all_of_the_incident():
    text = hangwatch("report", "--full", JOB)
    assert [sentence for sentence in SENTENCES if sentence not in text] == []
    assert "rank 2 (n1, pid 27256) is at train.py:10 in train" in text
    assert "distributed_c10d.py:5356 in barrier" in text


def test_the_page_draws_on_the_incident_the_snapshot_and_the_record(tmp_path):
    hangwatch("--out", tmp_path, "report", "--html", JOB)
    page = html.unescape((tmp_path / "incident-0001.html").read_text("utf-8"))
    assert [sentence for sentence in SENTENCES if sentence not in page] == []
    assert "<code>#1</code>" in page  # The incident's own table of calls begins at #4.
    assert "2.13.0+cpu" in page  # Only job.json has the versions.


def test_no_field_of_the_incident_is_lost():
    read = as_json(loading.load_incident(JOB / "incident-0001.json"))
    assert without_additions(read, INCIDENT) == INCIDENT


def test_no_field_of_the_record_is_lost():
    old = json.loads((JOB / "job.json").read_bytes())
    assert without_additions(as_json(loading.load_record(JOB / "job.json")), old) == old


def test_the_snapshot_replays_to_the_same_verdict(tmp_path):
    shutil.copy(JOB / "snapshot-0001.json", tmp_path / "snapshot.json")
    replayed = json.loads(golden_cases.outputs("live", tmp_path)["incident.json"])
    fields = ("kind", "phase", "step", "proven", "suspects", "waiting", "calls")
    old = {field: INCIDENT[field] for field in fields}
    assert without_additions(replayed, old) == old
    assert any("no NVIDIA driver" in line for line in replayed["unknown"])


def test_no_field_of_a_status_is_lost():
    [old] = json.loads((RELEASED / "status.json").read_bytes())["jobs"]
    assert without_additions(as_json(msgspec.convert(old, Status)), old) == old


@pytest.mark.parametrize("tag", MESSAGES)
def test_a_message_decodes_to_the_same_values(tag):
    data = bytes.fromhex(MESSAGES[tag])
    message = wire.decode(data)
    assert {name: getattr(message, name) for name in MESSAGE_FIELDS[tag]} == MESSAGE_FIELDS[tag]
    old, new = (msgspec.msgpack.decode(each[1:]) for each in (data, wire.encode(message)))
    if tag == "States":  # GPU readings travel as evidence, so one in a rank's state is skipped.
        del old[3][0]["no_gpu_because"]
        for delta in new[4][0][1]:  # The release ignores the items that follow its own five.
            del delta[5:]
    if tag in ("Heartbeat", "Pulse"):  # It also ignores those that follow the six of a step.
        for steps in new[1 + message.__struct_fields__.index("steps")].values():
            steps[:] = [step[:6] for step in steps]
    assert without_additions(new[: len(old)], old) == old


def test_a_wrapped_batch_script_has_its_script_and_its_settings():
    original, settings = script.unwrap((RELEASED / "wrapped.sbatch").read_bytes())
    assert original.startswith(b"#!/bin/bash\n#SBATCH --nodes=1\n")
    assert original.endswith(b'echo "started with $1"\npython train.py\n')
    assert settings == Settings(timeout={"default": 2.0, "startup": 120.0}, on_hang="kill")


def test_the_job_variable_describes_the_same_job():
    job = JobDescription((RELEASED / "job-variable.txt").read_text().strip())
    assert (job.host, job.node, job.python) == ("n1.example.org", "n1", "/venv/bin/python3")
    assert (job.run_dir, job.settings) == ("/dev/shm/hangwatch-0-2qycm2jj", "auto")
    assert job.variables["LD_LIBRARY_PATH"] == "/opt/cuda/lib64"
    plan = msgspec.json.decode(job.plan, type=JobPlan)
    assert (plan.out, plan.node, plan.name) == ("/app/out", "n1", "27181")
    assert plan.settings == Settings(out="out", timeout={"eval": 600.0}, on_hang="kill")
