"""Is any verdict wrong because ranks went over to Flight Recorder at different moments?

Usage: python benchmarks/handover.py [--first SEED] [--programs N]

Each seed gives a program for three ranks, which runs on gloo and on the stand-in for NCCL.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))

import fake_nccl
from handovers import Program
from jobs import Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=3, help="for each backend")
    options, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        variables = {"gloo": {}, "nccl": fake_nccl.build(Path(name) / "stand-in")}
        for seed in range(options.first, options.first + options.programs):
            for backend in variables:
                program, job = Program(seed, backend), Job(Path(name) / f"{backend}{seed}", backend)
                job.env |= variables[backend]
                try:
                    program.check(job)
                    outcome = "right"
                except AssertionError as error:
                    outcome, wrong = f"WRONG {error}\n{job.stderr}", wrong + 1
                finally:
                    with contextlib.redirect_stdout(io.StringIO()):
                        job.end()
                print(f"seed {seed:3}  {backend}  fault: {program.fault:9}{outcome}", flush=True)
    print(f"{wrong} wrong of {2 * options.programs}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
