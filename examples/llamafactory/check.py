"""Runs LLaMA-Factory under hangwatch, healthy and with rank 0 stuck, and checks both outcomes.

Usage: python examples/llamafactory/check.py [FOLDER]

FOLDER gets an environment of its own (1.2 GB), which later runs use again. Root is not needed.
The job is continued pre-training with LoRA and ZeRO-2, on two ranks on the CPU. It sticks just
after "Converting format of dataset", because this script holds a lock in the datasets cache.

Settings are the defaults, under which conversion gets 5 minutes. To be done sooner, set
HANGWATCH_TIMEOUT=data=30s.
"""

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
JOB = """
    llamafactory-cli train --stage pt --do_train --model_name_or_path tiny --finetuning_type lora
    --dataset first,second --cutoff_len 64 --max_steps 6 --per_device_train_batch_size 2
    --output_dir trained --overwrite_output_dir --overwrite_cache --preprocessing_num_workers 2
    --ddp_timeout 180000000 --ddp_backend gloo --report_to none --deepspeed zero2.json
"""
TIMEOUT_S = 1200


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def set_up() -> None:
    pip = ("env/bin/pip", "install", "--quiet")
    if not Path("ready").exists():
        run(sys.executable, "-m", "venv", "env")
        run(*pip, "torch==2.13.0")  # Alone, or another package would choose the release.
        run(*pip, "-r", HERE / "requirements.txt")
        run(*pip, "--no-deps", "llamafactory==0.9.5")
        # It is imported and never used, and PyPI's build does not load beside every torch.
        (next(Path("env").glob("lib/*/site-packages")) / "torchaudio.py").touch()
        run("env/bin/python", HERE / "prepare.py")
        Path("ready").touch()
    # pip builds within the source folder, which this user may not be able to write to.
    with tempfile.TemporaryDirectory() as copy:
        unneeded = shutil.ignore_patterns(".*", "build", "*.egg-info", Path.cwd().name)
        shutil.copytree(PROJECT, copy, ignore=unneeded, dirs_exist_ok=True)
        run(*pip, copy)


@contextlib.contextmanager
def watched(name: str) -> Iterator[subprocess.Popen[bytes]]:
    shutil.rmtree(name, ignore_errors=True)
    with open(f"{name}.log", "w") as log:
        command = [
            "hangwatch",
            "run",
            "--out",
            name,
            "--history=off",
            "--quiet",
            "--",
            *JOB.split(),
        ]
        job = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield job
    finally:
        # The whole group, since llamafactory-cli does not pass a signal on to its torchrun.
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)
            job.wait()


def report(name: str, checks: dict[str, bool]) -> bool:
    for claim, holds in checks.items():
        print(f"{name}: {'right' if holds else 'WRONG'}: {claim}", flush=True)
    return all(checks.values())


def healthy() -> bool:
    shutil.rmtree("trained", ignore_errors=True)
    with watched("healthy") as job:
        status = job.wait(TIMEOUT_S)
    log = Path("healthy.log").read_text()
    if status:
        sys.exit(log)
    state = json.loads(Path("trained/trainer_state.json").read_text())
    checks = {
        "all 6 steps were made": state["global_step"] == 6,
        "hangwatch said nothing": "hangwatch:" not in log,
        "there is no incident": not any(Path("healthy").glob("incident-*")),
    }
    return report("healthy", checks)


def second_lock() -> Path:
    """The lock that guards the second data set in the cache, which the healthy run has filled."""
    [info] = (p for p in Path("cache").rglob("dataset_info.json") if "second.json" in p.read_text())
    return Path(f"{info.parent}_builder.lock").resolve()


def stuck() -> bool:
    file, lock = Path("stuck/incident-0001.json"), second_lock()
    log, limit = Path("stuck.log"), time.monotonic() + TIMEOUT_S
    with open(lock, "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with watched("stuck") as job:
            while "Full report" not in (so_far := log.read_text(errors="replace")):
                if job.poll() is not None or time.monotonic() > limit:
                    sys.exit(f"{so_far}\nno verdict")
                time.sleep(0.5)
            incident = json.loads(file.read_text())
            fcntl.flock(held, fcntl.LOCK_UN)
            status = job.wait(TIMEOUT_S)
    before, mark, rest = so_far.partition("hangwatch:")
    text = mark + rest.partition("Full report")[0]
    print(text, flush=True)
    suspects = incident["suspects"]
    first = suspects[0] if suspects else {}
    checks = {
        "it stuck after the first conversion": "Converting format of dataset" in before,
        "rank 0 alone is blamed": [suspect["rank"] for suspect in suspects] == [0],
        "it lags in the data phase": (incident["kind"], incident["phase"])
        == ("lagging_rank", "data"),
        "the place is load_dataset in data/loader.py": "load_dataset(" in (first.get("code") or "")
        and first["file"].endswith("llamafactory/data/loader.py"),
        "the lock's path is given": str(lock) in text,
        "so is its holder": f"pid {os.getpid()})" in " ".join(text.split()),
        "freed, the job ends well": status == 0,
        "and the incident is resolved": json.loads(file.read_text())["resolved"],
    }
    return report("stuck", checks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path.home() / ".cache/hangwatch/llamafactory"
    parser.add_argument("folder", nargs="?", type=Path, default=default, metavar="FOLDER")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ.update(
        PATH=f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}",
        HF_DATASETS_CACHE=str(folder / "cache"),
        TORCH_EXTENSIONS_DIR=str(folder / "extensions"),
        CUDA_VISIBLE_DEVICES="",
        DS_ACCELERATOR="cpu",
        FORCE_TORCHRUN="1",
        NPROC_PER_NODE="2",
    )
    set_up()
    results = [healthy(), stuck()]
    print(f"{sum(results)}/{len(results)} right; the logs are in {folder}")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
