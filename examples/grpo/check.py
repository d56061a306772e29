"""Runs train.py under hangwatch, healthy and with a stuck reward function, and checks both.

Install requirements.txt first. The timeouts are the defaults.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("train.py").resolve())
JOB = ["hangwatch", "--out", "out", "torchrun", "--standalone", "--nproc-per-node=2", SCRIPT]


def run(*arguments: str) -> tuple[str, dict | None]:
    """Run the job until it ends or has an incident. Return its log, and that incident."""
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "log"), Path(folder, "out/incident-0001.json")
        with log.open("w") as output:
            job = subprocess.Popen([*JOB, *arguments], cwd=folder, stdout=output, stderr=output)
        while job.poll() is None and not report.exists():
            time.sleep(0.5)
        job.terminate()
        job.wait()
        return log.read_text(), json.loads(report.read_text()) if report.exists() else None


def main() -> None:
    log, incident = run()
    said = [line for line in log.splitlines() if "hangwatch:" in line]
    if incident or len(said) != 1 or "10 steps on 2 ranks" not in said[0]:
        sys.exit(f"{log}\nThe healthy job should have had only a summary of 10 steps.")
    print(f"healthy: {said[0]}", flush=True)

    log, incident = run("--hang")
    found = incident and [(s["rank"], s["function"]) for s in incident["suspects"]]
    if found != [(1, "judge")] or (incident["kind"], incident["phase"]) != (
        "lagging_rank",
        "train",
    ):
        sys.exit(f"{log}\nThe report should have named rank 1, in its reward function.")
    print(f"stuck: after {incident['stalled_for_s']} s: {incident['headline']}")


if __name__ == "__main__":
    main()
