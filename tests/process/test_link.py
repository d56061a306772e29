"""Two jobs on one host keep their connections apart."""

import socket

from jobs import TRAINING, Job, blamed, free_port

from hangwatch.transport import link


def test_two_jobs_on_one_host_never_mix_though_one_holds_the_others_port(tmp_path):
    ports = [free_port(), free_port()]
    jobs = {}
    try:
        with socket.socket() as squatter:
            squatter.bind(("127.0.0.1", link.ports(f"127.0.0.1:{ports[0]} none", None)[0]))
            squatter.listen()
            for hung, port in enumerate(ports):
                for index in range(2):
                    (tmp_path / f"{hung}{index}").mkdir()
                    job = jobs[hung, index] = Job(tmp_path / f"{hung}{index}")
                    job.env |= {"HOME": str(tmp_path), **({"HANG": "1"} if hung else {})}
                    waits = "while not os.path.exists('../go'): time.sleep(0.2); hangwatch.step()"
                    job.write(TRAINING, waits).start(
                        [
                            *("torchrun", "--nnodes=2", f"--node-rank={index}"),
                            *("--master-addr=127.0.0.1", f"--master-port={port}", "train.py"),
                        ],
                        ["--timeout=train=5s", "--on-hang=kill"],
                    )
            assert (jobs[1, 0].wait(), jobs[1, 1].wait()) == (124, 124)
        assert blamed(jobs[1, 0].incidents()[0]) == [(1, jobs[1, 0].line())]
        (tmp_path / "go").touch()
        jobs[0, 0].assert_healthy()
        jobs[0, 1].assert_healthy()
    finally:
        for job in jobs.values():
            job.end()
