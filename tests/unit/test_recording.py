"""The recording of the coordinator's events that `--debug` writes, and its replay."""

import stat
import sys

import pytest
from fake_job import FakeJob
from msgspec.structs import replace

from hangwatch.coordinator import recording


class RecordedJob(FakeJob):
    def handle(self, event):
        self.recorder.add(event, self.now)
        super().handle(event)


@pytest.fixture(autouse=True)
def wait_for_the_disk(monkeypatch):
    monkeypatch.setattr(recording, "_CLOSE_TIMEOUT_S", 60)


def record(folder):
    """Record a job that is killed for a mismatch, and return it with the recording's path."""
    job = RecordedJob(size=4, nodes=2, on_hang="kill", debug=True, notify_url="https://h/T0KEN")
    job.recorder = recording.EventRecorder(replace(job.plan, out=str(folder)))
    job.run(2).mismatch(3)
    job.run(20).recorder.close()
    [path] = folder.iterdir()
    return job, path


def decisions(log):
    return [(at, line) for at, effect in log if (line := recording.describe(effect))]


def test_a_replay_makes_the_same_decisions_at_the_same_times(tmp_path):
    job, path = record(tmp_path)
    assert job.kills and decisions(recording.replay(path.read_bytes())) == decisions(job.log)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and b"T0KEN" not in path.read_bytes()


def test_a_recording_that_is_full_or_cut_off_replays_as_far_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 10_000)
    job, path = record(tmp_path)
    assert path.stat().st_size <= 10_000
    replayed, whole = decisions(recording.replay(path.read_bytes()[:-3])), decisions(job.log)
    assert 0 < len(replayed) < len(whole) and replayed == whole[: len(replayed)]


@pytest.mark.parametrize(
    ("content", "error"), [(None, "cannot replay"), (b"{}", "is no recording")]
)
def test_a_file_that_cannot_be_replayed_gets_a_clear_error(tmp_path, monkeypatch, content, error):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["recording", str(tmp_path / "file")])
    with pytest.raises(SystemExit, match=error):
        recording.main()
