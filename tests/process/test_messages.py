"""A real coordinator goes on watching its job through malformed messages and a flood."""

from pathlib import Path

import zmq
from jobs import KILL, until

from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import link, wire


def test_a_job_is_watched_on_through_junk_and_a_flood(job):
    job.write(
        """\
        import os, time, hangwatch
        print(os.environ["_HANGWATCH_RUN_DIR"], flush=True)
        while not os.path.exists("hang"):
            time.sleep(0.05)
            hangwatch.step()
        time.sleep(999)  # here
        """
    ).start(options=[*KILL, "--timeout=train=8s"])
    job.printed("\n")
    coordinator = job.helper("coordinator.server")
    hello = wire.encode(wire.Hello("n2"))
    rounds = {
        "another version": [[b"\x02" + hello[1:]]],
        "malformed": [[hello[:1] * wire.FRAME_BYTES] * 1100],  # over 64 MiB
        "messages a second": [[hello]] * 5000,
    }
    for refusal, batch in rounds.items():
        with link.dealer() as peer:
            peer.setsockopt(zmq.SNDTIMEO, 60_000)
            peer.connect(RunDir(job.stdout.strip()).endpoint)
            for frames in batch:
                peer.send_multipart(frames)

            def refused(peer=peer, refusal=refusal, batch=batch):
                for frames in batch[1:]:
                    peer.send_multipart(frames)
                return any(refusal in line for line in job.said)

            until(refused, refusal)
    peak_kb = Path(f"/proc/{coordinator}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak_kb) < 512 * 1024
    assert (len(job.said), job.incidents(), job.helper("coordinator.server")) == (
        3,
        [],
        coordinator,
    )
    (job.folder / "hang").touch()
    assert job.wait() == 124 and job.incidents()[0]["suspects"][0]["line"] == job.line()
