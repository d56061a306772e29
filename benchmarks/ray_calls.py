"""How much CPU time do Ray's calls gain when they are watched?

Usage: python benchmarks/ray_calls.py [--rounds N]

It starts two local instances of Ray, so run it in a network namespace of its own on a shared host.
"""

import argparse
import sys

import turns

JOB = """\
import os, sys, time
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
@ray.remote
class Echo:
    def echo(self):
        return 1
    def cpu_s(self):
        return time.thread_time()
actor = Echo.remote()
finished = actor.echo.remote()
ray.get(finished)
def per_call(clock, work, count):
    began = clock()
    work(count)
    return (clock() - began) / count * 1e6
def get(count):
    for _ in range(count):
        ray.get(finished)
def call(count):
    ray.get([actor.echo.remote() for _ in range(count)])
TURNS = {
    "get": (time.thread_time, get, 2000),
    "call": (time.thread_time, call, 500),
    "task": (lambda: ray.get(actor.cpu_s.remote()), call, 500),
}
print("_hangwatch_agent.ray.tasks" in sys.modules, flush=True)
for line in sys.stdin:
    print(per_call(*TURNS[line.strip()]), flush=True)
"""
CALLS = {
    "get": "ray.get on a finished object",
    "call": "an actor call, in its caller",
    "task": "an actor call, in the actor",
}
TARGET_US = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    gains = {}
    with turns.workplace() as folder:
        (folder / "train.py").write_text(JOB)
        command = [turns.PYTHON, "train.py"]
        with (
            turns.start(command, folder) as alone,
            turns.start([*turns.WATCH, *command], folder) as watched,
        ):
            if (turns.hear(alone), turns.hear(watched)) != ("False", "True"):
                sys.exit("the agent must be in the watched job, and not in the other")
            for name, what in CALLS.items():
                results: dict[object, list[float]] = {alone: [], watched: []}
                for index in range(options.rounds):
                    for job in (alone, watched) if index % 2 else (watched, alone):
                        results[job].append(float(turns.ask(job, name)))
                print(what)
                gains[name], _ = turns.compare(results[alone], results[watched], "µs")
                print(f"{'gain':22}{gains[name]:9.2f} µs")
    sys.exit(not turns.judge(CALLS["get"], gains["get"], TARGET_US, "µs"))


if __name__ == "__main__":
    main()
