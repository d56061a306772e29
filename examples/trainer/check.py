"""Runs finetune.py alone, watched, and with each of its hangs, and checks every outcome.

Settings are the defaults, under which start-up and conversion get 5 minutes each. To be done
sooner, set HANGWATCH_TIMEOUT=startup=30s,data=30s.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("finetune.py").resolve()
JOB = ["torchrun", "--standalone", "--nproc-per-node=2", str(SCRIPT)]
WATCH = ["hangwatch", "--out", "out", "--history", "off", "--quiet"]
EXPECTED = {
    "startup": ("missing_rank", 1),
    "data": ("lagging_rank", 0),
    "train": ("lagging_rank", 1),
}


def healthy() -> bool:
    losses = []
    for prefix in ([], WATCH):
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run([*prefix, *JOB], cwd=folder, capture_output=True, text=True)
        if done.returncode or "hangwatch:" in done.stderr:
            sys.exit(done.stderr)
        losses += re.findall(r"final loss (\S+)", done.stdout)
    print(f"healthy: silent; loss {losses[0]} alone, {losses[1]} watched", flush=True)
    return losses[0] == losses[1]


def hung(phase: str) -> bool:
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        file = Path(folder, "out/incident-0001.json")
        job = subprocess.Popen([*WATCH, *JOB, "--hang", phase], cwd=folder, stdout=log, stderr=log)
        while job.poll() is None and not file.exists():
            time.sleep(0.5)
        job.terminate()
        job.wait()
        if not file.exists():
            sys.exit(Path(log.name).read_text())
        incident = json.loads(file.read_text())
    print(f"{phase}: after {incident['stalled_for_s']} s: {incident['headline']}", flush=True)
    kind, rank = EXPECTED[phase]
    return (
        (incident["kind"], incident["phase"]) == (kind, phase)
        and {suspect["rank"] for suspect in incident["suspects"]} == {rank}
        and incident["suspects"][-1]["code"].endswith(f"# hangs in {phase}")
    )


if __name__ == "__main__":
    results = [healthy(), *map(hung, EXPECTED)]
    print(f"{sum(results)}/{len(results)} right")
    sys.exit(not all(results))
