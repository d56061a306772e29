"""Simulated histories of a cluster's jobs, with or without bad nodes."""

import math
import random
from dataclasses import dataclass

import msgspec

from hangwatch.history import folder
from hangwatch.model.history import Fault, Place, Run

BEGINNING = 1_767_225_600.0  # 2026-01-01
PLACES = [Place("/app/data.py", 88, "__getitem__"), Place("/app/train.py", 71, "train_epoch")]


def fault(time=BEGINNING, **fields):
    return Fault(**{"kind": "lagging_rank", "effect": "hang", "time": time, "open": True, **fields})


def run(job, started=BEGINNING, **fields):
    """Return the record of a healthy run of an hour, with these fields replaced."""
    healthy = {
        "format": 1,
        "id": f"{int(started):x}{job.encode().hex()}",
        "job": job,
        "scope": "slurm",
        "host": "n1",
        "started": started,
        "updated": started + 3600,
        "outcome": "finished",
        "ended": True,
        "script": "train.py",
        "ranks": 8,
        "hosts": ["n1"],
        "gpu_s": {"training": 8 * 3600.0},
    }
    return Run(**healthy | fields)


def save(path, runs):
    path.mkdir(parents=True, exist_ok=True)
    for one in runs:
        (path / folder.file_name(one)).write_bytes(msgspec.json.encode(one))
    return path


@dataclass
class Cluster:
    """A cluster whose nodes are used unevenly, by jobs of 1 to `nodes / 2` nodes.

    The scheduler prefers the first nodes, and a quarter of the nodes only get small or long jobs.
    A good node fails a job with the mean chance `rate`, which is spread as `chance` says: evenly
    over each "node" of a job, over the "hours" that nodes work, or over each "job" as a whole.
    """

    nodes: int = 64
    jobs: int = 1000
    rate: float = 0.004
    chance: str = "node"
    bad_rate: float = 0.15  # with which a bad node fails each of its jobs

    def history(self, seed, bad=0):
        """Return the runs, and the names of the bad nodes."""
        rng = random.Random(seed)
        names = [f"gpu-{index:03}" for index in range(self.nodes)]
        planted = set(rng.sample(names, bad))
        sizes = [2**power for power in range(self.nodes.bit_length() - 1)]
        weights = [1 / math.sqrt(size) for size in sizes]
        mean_size = sum(map(math.sqrt, sizes)) / sum(weights)
        runs, eighth = [], self.nodes // 8
        for number in range(self.jobs):
            size, hours = rng.choices(sizes, weights)[0], rng.lognormvariate(0.5, 1)
            pool = names[: rng.choice((self.nodes // 2 + eighth, self.nodes, self.nodes))]
            if size <= eighth and (draw := rng.random()) < 0.3:
                pool, hours = (
                    (names[-eighth:], hours) if draw < 0.15 else (names[:eighth], 8 * hours)
                )
            hosts = rng.sample(pool, size)
            usual = (
                self.rate * {"node": 1, "hours": hours / 4, "job": mean_size / size}[self.chance]
            )
            failed = [h for h in hosts if rng.random() < (self.bad_rate if h in planted else usual)]
            started = BEGINNING + 60 * 86400 * (number + rng.random()) / self.jobs
            runs.append(_simulated(rng, str(48000 + number), started, hours, hosts, failed))
        return runs, planted


def _simulated(rng, job, started, hours, hosts, failed):
    """Return a run that ends with the first of the failed nodes, or else by its own code."""
    outcome = rng.choices(("finished", "hung", "crashed", "interrupted"), (75, 8, 10, 7))[0]
    hours *= rng.random() if failed else 1
    ended, faults, ranks = started + 3600 * hours, [], 8 * len(hosts)
    if failed:
        outcome, faults = "hung", [fault(ended, kind="node_lost", bad_nodes=[rng.choice(failed)])]
    elif outcome == "hung":
        faults = [fault(ended, places=rng.choices(PLACES, (3, 1)))]
    spent_s = {"training": 3400 * hours, "checkpoints": 200 * hours, "startup": 120}
    spent_s |= {"stalls": 600} if faults else {}
    gpu_s = {use: round(ranks * seconds, 3) for use, seconds in spent_s.items()}
    fields = {"outcome": outcome, "ranks": ranks, "hosts": hosts, "gpu_s": gpu_s, "faults": faults}
    return run(job, started, updated=ended, host=hosts[0], **fields)
