"""What a real rank writes into its journal about its versions and variables."""

import platform
from pathlib import Path

from hangwatch.node.tracker import RankTracker


def test_a_ranks_setup_has_its_versions_and_its_nccl_variables_alone(job):
    job.env = {name: value for name, value in job.env.items() if "NCCL_" not in name}
    job.env |= {"NCCL_ALGO": "r" * 999, "HF_TOKEN": "secret", "MY_NCCL_KEY": "secret"}
    job.write("__version__ = '2.9.1'", name="deepspeed.py").write(
        """\
        import os
        os.environ.update({f"TORCH_NCCL_{n:02}": "1" for n in range(40)})
        import deepspeed
        print(os.environ["_HANGWATCH_RUN_DIR"], flush=True)
        input()
        """
    ).start(options=[]).printed("\n")
    [path] = Path(job.stdout.strip()).glob("*.journal")
    job.until(lambda: not path.stat().st_size, "the relay")  # It moves the file.
    watched = RankTracker(path, "host", 0.0)
    job.until(lambda: watched.poll(0.0, frozenset()) or "deepspeed" in watched.setup())
    job.until(lambda: "TORCH_NCCL_00" in watched.setup())
    setup = watched.setup()
    watched.close()
    assert setup == {
        "script": "train.py",
        "python": platform.python_version(),
        "deepspeed": "2.9.1",
        "NCCL_ALGO": "r" * 200,
        **{f"TORCH_NCCL_{n:02}": "1" for n in range(31)},
    }
