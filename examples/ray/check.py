"""Runs train.py under hangwatch, healthy and with a stuck rank that Ray Train must restart.

Install requirements.txt first. It starts a local Ray, with usage statistics off.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("train.py").resolve())
WATCH = ["hangwatch", "run", "--out=out", "--timeout=train=20s", "--on-hang=kill-ranks", "--"]


def run(*arguments: str) -> tuple[str, list[dict]]:
    """Run the job, which must succeed. Return its log and its incidents."""
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            [*WATCH, sys.executable, SCRIPT, *arguments],
            cwd=folder,
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if job.returncode:
            sys.exit(f"{job.stdout}\nThe job has ended with status {job.returncode}.")
        reports = sorted(Path(folder).glob("out/incident-*.json"))
        return job.stdout, [json.loads(report.read_text()) for report in reports]


def main() -> None:
    log, incidents = run()
    said = [line for line in log.splitlines() if "hangwatch:" in line]
    if incidents or len(said) != 1 or "40 steps on 2 ranks" not in said[0]:
        sys.exit(f"{log}\nThe healthy job should have had only a summary of 40 steps.")
    print(f"healthy: {said[0]}", flush=True)

    log, incidents = run("--hang")
    found = [[(s["rank"], s["function"]) for s in one["suspects"]] for one in incidents]
    if found != [[(1, "fetch_batch")]]:
        sys.exit(f"{log}\nOne report should have named rank 1, in fetch_batch.")
    if "reached step 40, from step 20" not in log:
        sys.exit(f"{log}\nRay Train should have resumed from the checkpoint of step 20.")
    print(f"stuck, and resumed from step 20: {incidents[0]['headline']}")


if __name__ == "__main__":
    main()
