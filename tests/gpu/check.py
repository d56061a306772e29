"""Runs the GPU tests and the GPU benchmark, and prints a table to send back.

It uses the torch of this Python, and changes nothing in its environment. The ranks share one card
if there are too few. The table goes to stdout, and holds no path and no name of a host or a user.
The status is 0 if all has passed, 1 if a check has failed, and 2 if the machine lacks something.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import machine
from machine import ROOT

_STAND_IN = "NO GPU: this ran on the CPU stand-in for NCCL, and says nothing of a real card."
_BENCHMARK_LIMIT_S = 600


def say(text):
    for line in text.splitlines():
        print(f"gpu-check: {line}", file=sys.stderr, flush=True)


def public(message):
    """Return the first line of an error, without paths, addresses, and the names of this user."""
    line = (message.strip().splitlines() or [""])[0]
    line = re.sub(r"\w+://\S+|(?<![\w.])(?:\d+\.){3}\d+(?![\w.])", "ADDRESS", line)
    line = re.sub(r"(?:/[^\s/'\"]+)+/", "", line)
    host = os.uname().nodename
    for name in filter(None, (host, host.partition(".")[0], os.environ.get("USER"))):
        line = re.sub(rf"\b{re.escape(name)}\b", "NAME", line)
    return line.replace("|", "/")[:160]


def results(report):
    """Return each test's name, result and seconds, from the text of pytest's JUnit report."""
    rows = []
    for case in ElementTree.fromstring(report).iter("testcase"):
        if "name" not in case.attrib:
            continue  # The test was interrupted.
        name = re.sub(r"^test_|.*\[|\]$", "", case.get("name")).replace("_", " ")
        result = "passed"
        for tag, word in (("skipped", "not run"), ("error", "FAILED"), ("failure", "FAILED")):
            if (found := case.find(tag)) is not None:
                result = f"{word}: {public(found.get('message', ''))}"
        rows.append((name, result, f"{float(case.get('time')):.0f}"))
    return rows


def table(heading, rows):
    """Return a table in Markdown, which is readable in a terminal too."""
    widths = [min(64, max(map(len, column))) for column in zip(heading, *rows, strict=True)]
    lines = [heading, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def run_tests(python, folder, variables, everything):
    """Run the GPU tier, show its progress, and return a row for each test."""
    report = folder / "tests.xml"
    command = [python, "-m", "pytest", "-v", "-p", "no:cacheprovider", f"--junitxml={report}"]
    command += [f"--basetemp={folder / 'jobs'}", "-m", "gpu" if everything else "gpu and essential"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with (
        open(folder / "tests.log", "w") as log,
        subprocess.Popen(
            [*command, ROOT / "tests/gpu"], cwd=folder, env=variables, **output
        ) as run,
    ):
        for line in run.stdout:
            log.write(line)
            if found := re.search(r"::(test_.+ (?:PASSED|FAILED|ERROR|SKIPPED))", line):
                say(found[1])
    rows = results(report.read_text()) if report.exists() else []
    if run.returncode not in (0, 1) or not rows:
        rows.append(("the remaining tests", f"FAILED: pytest's status is {run.returncode}", ""))
    return rows


def run_benchmark(python, folder, variables, stand_in):
    """Return the benchmark's table, or None if it has failed."""
    command = [python, ROOT / "benchmarks/gpu.py", *(["--stand-in"] if stand_in else [])]
    with open(folder / "benchmark.log", "w") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        try:
            done = subprocess.run(command, env=variables, timeout=_BENCHMARK_LIMIT_S, **options)
        except subprocess.TimeoutExpired:
            return None
    return None if done.returncode else done.stdout.strip()


def check(options, folder):
    """Print the tables, and return whether everything has passed."""
    began = time.monotonic()
    if options.stand_in:
        versions = {"card": "none", "driver": "none", "torch": machine.torch_version()}
        versions["NCCL"] = "a stand-in on the CPU"
    else:
        versions = machine.real_gpu()
    say("making a temporary environment around this torch")
    programs = machine.borrow_torch(folder / "venv")
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "TEST_"))}
    variables |= {
        "PATH": os.pathsep.join(
            map(str, (programs, Path(sys.executable).parent, *os.get_exec_path()))
        ),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_GPU": "stand-in" if options.stand_in else "real",
        "TEST_WAIT_LIMIT_S": "240" if options.stand_in else "120",
    }
    say("measuring the costs")
    costs = run_benchmark(programs / "python", folder, variables, options.stand_in)
    say("running the tests")
    # Ctrl-C reaches pytest too, which ends its job and still writes its report.
    signal.signal(signal.SIGINT, lambda *_: None)
    rows = run_tests(programs / "python", folder, variables, options.all)
    passed = sum(result == "passed" for _, result, _ in rows)
    parts = [
        _STAND_IN if options.stand_in else "hangwatch on real NCCL.",
        table(("what", "version"), list((versions | machine.software()).items())),
        table(("check", "result", "seconds"), rows),
        costs or "The benchmark has FAILED.",
        f"{passed} of {len(rows)} checks passed, in {time.monotonic() - began:.0f} s.",
    ]
    print(*parts, sep="\n\n")
    return bool(costs) and not any(result.startswith("FAILED") for _, result, _ in rows)


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--all", action="store_true", help="run every GPU test, which takes longer")
    parser.add_argument("--stand-in", action="store_true", help="try this script without a GPU")
    options = parser.parse_args()
    folder, status = Path(tempfile.mkdtemp(prefix="gpu-check-")), 2
    try:
        status = 0 if check(options, folder) else 1
    except machine.Missing as missing:
        say(str(missing))
    except KeyboardInterrupt:
        status = 130
    finally:
        shutil.rmtree(folder / "venv" if status == 1 else folder, ignore_errors=True)
    if status == 1:
        say(f"the logs and reports are in {folder}; unlike the table, they hold paths and names")
    sys.exit(status)


if __name__ == "__main__":
    main()
