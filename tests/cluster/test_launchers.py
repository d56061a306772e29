"""mpirun on two hosts, under `hangwatch run`."""

from jobs import KILL, TRAINING, blamed, needs, summary
from launchers import FROM_MPI, MPIRUN


def test_mpirun_on_two_hosts(network):
    needs("orterun")
    alpha = network.alpha.write(FROM_MPI, TRAINING)
    meet = ["env", "MASTER_ADDR=alpha", "MASTER_PORT=29500"]
    with network.remote_shell() as shell:
        remote = ["--mca", "plm_rsh_agent", shell, "--host", "alpha,beta"]
        assert alpha.start([*MPIRUN, *remote, *meet, "python", "train.py"], KILL).wait() == 124
    [incident] = alpha.incidents()
    assert (blamed(incident), incident["suspects"][0]["host"]) == ([(1, alpha.line())], "beta")


def test_torchrun_under_mpirun_on_two_hosts(network):
    needs("orterun")
    alpha = network.alpha.write(TRAINING)
    task = (
        "HANG=1 torchrun --nnodes=2 --node-rank=$OMPI_COMM_WORLD_RANK --master-addr=alpha train.py"
    )
    with network.remote_shell() as shell:
        remote = ["--mca", "plm_rsh_agent", shell, "--host", "alpha,beta"]
        assert alpha.start([*MPIRUN, *remote, "sh", "-c", task], KILL).wait() == 124
    assert [summary(i) for i in alpha.incidents()] == [
        ("lagging_rank", "train", [(1, alpha.line())])
    ]
