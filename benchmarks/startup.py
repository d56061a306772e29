"""How much later does a rank start, a Python process that is no rank, and a whole launch end?

Usage: python benchmarks/startup.py [--rounds N]
"""

import argparse
import json
import subprocess
import sys
import time

import turns

# In a watched job: starts an empty script with the agent and without, in turn. It is run as a
# rank or as a rank's child, which differ in their variables alone.
STARTER = """\
import json, os, resource, sys, time
bare = {name: value for name, value in os.environ.items() if "HANGWATCH" not in name}
del bare["PYTHONPATH"]
CHECK = '''
import sys
agent = sys.modules.get("_hangwatch_agent")
assert sys.argv[1] == ("bare" if agent is None else "asleep" if not hasattr(agent, "process")
    else "rank" if agent.process.rank else "child")
'''
def start(environment, role):
    began = time.perf_counter()
    pid = os.posix_spawn(sys.executable, [sys.executable, "-c", CHECK, role], environment)
    assert os.waitpid(pid, 0)[1] == 0
    return (time.perf_counter() - began) * 1e3
rounds, results = int(sys.argv[1]), []
for variables, role in (({}, "child"), ({"RANK": "0", "WORLD_SIZE": "1"}, "rank")):
    pairs = [(start(bare, "bare"), start(os.environ | variables, role)) for _ in range(rounds)]
    results.append(list(zip(*pairs)))
def cpu_ms(environment, role):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start(environment, role)
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) * 1e3
unprefixed = os.environ | {"_HANGWATCH_JOB": "", "_HANGWATCH_INTERPRETER": sys.executable}
pairs = [(cpu_ms(bare, "bare"), cpu_ms(unprefixed, "asleep")) for _ in range(rounds)]
print(json.dumps([*results, list(zip(*pairs))]))
"""
# Long enough for the relay and the coordinator to have started, as in any job that imports torch.
JOB = "import time; time.sleep(1)"
RANK_TARGET_MS, CHILD_TARGET_MS, LAUNCH_TARGET_S = 10.0, 2.0, 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="and a tenth as many launches")
    rounds = parser.parse_args().rounds
    with turns.workplace() as folder:
        (folder / "starter.py").write_text(STARTER)
        command = [*turns.WATCH, sys.executable, "starter.py", str(rounds)]
        child, rank, asleep = json.loads(subprocess.check_output(command, cwd=folder))

        def launch(*prefix: str) -> float:
            began = time.perf_counter()
            subprocess.run([*prefix, sys.executable, "-c", JOB], cwd=folder, check=True)
            return time.perf_counter() - began

        pairs = [(launch(), launch(*turns.WATCH)) for _ in range(max(rounds // 10, 1))]
    met = True
    for what, (alone, watched), target, unit in (
        ("a rank", rank, RANK_TARGET_MS, "ms"),
        ("a process that is no rank", child, CHILD_TARGET_MS, "ms"),
        ("the CPU time of any Python under `hangwatch env`", asleep, CHILD_TARGET_MS, "ms"),
        ("a launch", map(list, zip(*pairs, strict=True)), LAUNCH_TARGET_S, "s"),
    ):
        added, _ = turns.compare(alone, watched, unit)
        met &= turns.judge(f"added to {what}", added, target, unit)
    sys.exit(not met)


if __name__ == "__main__":
    main()
