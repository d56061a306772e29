"""The record that a real job leaves, and that its folder can never harm the job."""

import os
import signal

from commands import SOLO
from jobs import free_port, until

STEPS = "import os, time, hangwatch\nfor _ in range(5): hangwatch.step()\n"


def test_a_restarted_job_is_one_job_and_its_records_hold_no_source_text(job):
    job.write(
        STEPS,
        """\
        if not os.path.exists("ran"):
            open("ran", "w").close()
            time.sleep(int("98765"))  # here
        """,
    )
    assert job.start(options=["--timeout=train=2s", "--on-hang=restart"]).wait() == 0
    past, rest = job.history()
    assert (past["outcome"], past["runs"], past["hangs"], past["ranks"]) == ("finished", 2, 1, 1)
    places = [(place["file"], place["line"]) for place in rest["places"]]
    assert places == [(str(job.folder / "train.py"), job.line())]
    assert rest["gpu_hours"]["stalls"] > 0 and "int(" not in str(job.records())


def test_a_record_survives_a_sigkill_of_the_job_and_of_hangwatch(job):
    job.write(SOLO).start().until(job.records, "a record")
    processes = job.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes:
            os.kill(pid, number)
    past, _ = job.history()
    assert (past["outcome"], past["ranks"]) == ("unknown", 1)


def test_a_job_without_a_wrapper_leaves_a_record_of_its_crash(job):
    job.write("import hangwatch; hangwatch.start()\n", SOLO, "raise OSError\n")
    job.launch(["python", "train.py"]).until(job.records, "a record")
    (job.folder / "end").touch()
    until(lambda: not job.processes(), "the node daemon to end")
    assert [(record["outcome"], record["ended"]) for record in job.records()] == [("crashed", True)]


def test_a_job_under_hangwatch_env_leaves_one_record(job):
    ranks = "for rank in 0 1; do RANK=$rank python train.py & done; wait"
    job.env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job.write(SOLO).launch(["sh", "-c", f'eval "$(hangwatch env)"; {ranks}'])
    job.until(lambda: job.records() and len(job.stdout.split()) == 2, "a record, and both ranks")
    (job.folder / "end").touch()
    until(lambda: not job.processes(), "the node daemon to end")
    assert [(record["outcome"], record["ranks"]) for record in job.records()] == [("finished", 2)]


def test_two_prefixes_leave_one_record_and_none_if_that_is_turned_off(job):
    assert job.start(["true"], ["--history=off"]).wait() == 0 and job.records() == []
    assert job.start(["hangwatch", "run", "--", "false"], []).wait() == 1
    assert [record["outcome"] for record in job.records()] == ["crashed"]


def test_a_folder_that_cannot_be_written_is_mentioned_only_if_the_user_chose_it(job):
    job.env["XDG_STATE_HOME"] = "/proc/state"
    job.write(STEPS).start().assert_healthy()
    job.write(SOLO).start(options=["--history=/proc/state"]).until(lambda: job.said)
    (job.folder / "end").touch()
    assert job.wait() == 0
    [line] = job.said
    assert line.startswith("hangwatch: cannot keep this job's record in /proc/state: No such file")
