"""`hangwatch status` and `dump` from another node of the job, and from a login node."""

from commands import SOLO, dump_shows, hangwatch, rows, status_when
from jobs import TRAINING, needs


def test_another_node_of_the_job_shows_all_of_it(network):
    for index, host in enumerate(network.write(TRAINING).hosts):
        host.env |= {"HANG": "1", "RANK": str(index), "WORLD_SIZE": "2"}
        host.env |= {"MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
        host.start(options=["--timeout=off"])
    status = status_when(
        network.beta,
        lambda s: rows(s) == [("awaited", [1]), ("waiting", [0])] and s["worlds"][0]["step"] == 3,
    )
    assert status["host"] == "alpha"
    dump_shows(network.beta, "rank 0 .*all_reduce")


def test_a_slurm_job_is_reached_from_a_login_node(slurm):
    needs("unshare", root=True)
    job = slurm.job.write(SOLO)
    slurm.submit("--nodes=2", "--wrap", "srun python train.py")
    # The cluster's nodes share this machine's /dev/shm, which a login node would not see.
    login = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"]
    for name in (slurm.id, "out"):
        status = status_when(job, lambda s: rows(s) == [("running", [0, 1])], name, login)
        assert (status["job"], status["worlds"][0]["rows"][0]["hosts"][0][0]) == (slurm.id, "n")
    dump_shows(job, "train.py:", slurm.id, login)
    (job.folder / "end").touch()
    slurm.assert_healthy()
    assert "that job ended" in hangwatch(job, "status", "out", prefix=login).stderr
