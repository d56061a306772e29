"""Changes an srun command so that its tasks get the agent and the job's key.

`shell/srun` runs this without site-packages, so it may import only the standard library.
"""

import contextlib
import itertools
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from hangwatch.agent import discovery, layout
from hangwatch.launch.slurm import options
from hangwatch.transport import keys


def adapt(args: list[str], environ: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments to run srun with, and the variables to set for it."""
    changes = {"PYTHONPATH": discovery.with_agent(environ.get("PYTHONPATH", ""))}
    run_dir = Path(discovery.JobDescription(environ[layout.JOB_VARIABLE]).run_dir)
    with contextlib.suppress(OSError):  # The run folder exists only on the wrapper's node.
        key = keys.of_wrapper(run_dir, run_dir.name)
        changes[keys.KEY_VARIABLE] = f"{run_dir.name}:{key.hex()}"
        (run_dir / "spread").touch()
    environ = {**environ, **changes}
    # Each part of a heterogeneous step, between colons, has options of its own.
    colons = [index for index, word in enumerate(args) if word == ":"]
    adapted: list[str] = []
    for start, end in itertools.pairwise((-1, *colons, len(args))):
        adapted += [*_with_export(args[start + 1 : end], environ), ":"]
    return adapted[:-1], changes


def _with_export(args: list[str], environ: Mapping[str, str]) -> list[str]:
    """Return the arguments with an `--export` that includes hangwatch's variables, if needed."""
    given = [option for option in options.parse("srun", args)[0] if option.means("--export", 5)]
    inherited = environ.get("SRUN_EXPORT_ENV") or environ.get("SLURM_EXPORT_ENV") or "ALL"
    before = (given[-1].value or "") if given else inherited
    after = _exports(before, environ)
    if after == before:
        return args
    start, end = (given[-1].start, given[-1].end) if given else (0, 0)
    return [*args[:start], f"--export={after}", *args[end:]]


def _exports(listed: str, environ: Mapping[str, str]) -> str:
    """Return the value of `--export` with hangwatch's variables added."""
    entries = [entry for entry in listed.split(",") if entry.upper() not in ("NONE", "NIL")]
    for index, entry in enumerate(entries):
        name, equals, value = entry.partition("=")
        if name == "PYTHONPATH" and equals:
            entries[index] = f"{name}={discovery.with_agent(value)}"
    names = {entry.partition("=")[0] for entry in entries}
    if "ALL" not in {name.upper() for name in names}:
        # Only names are listed, because other users can read a command line.
        entries += (n for n in (*layout.EXPORTED, keys.KEY_VARIABLE) if n in environ.keys() - names)
        entries += [] if "PYTHONPATH" in names else [f"PYTHONPATH={discovery.SITE_DIR}"]
    return ",".join(entries)


def main() -> None:
    """Print the shell commands with which `shell/srun` sets the arguments and the variables."""
    if discovery.is_foreign(discovery.JobDescription(os.environ[layout.JOB_VARIABLE])):
        return
    args, changes = adapt(sys.argv[1:], os.environ)
    assignments = shlex.join(f"{name}={value}" for name, value in changes.items())
    sys.stdout.buffer.write(os.fsencode(f"export {assignments}; set -- {shlex.join(args)}"))
