"""`hangwatch sbatch`: submits a copy of the script that runs it under watch."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from hangwatch.launch import nesting, spawning
from hangwatch.launch.cleanup import CleanupProcess
from hangwatch.launch.plan import out_folder
from hangwatch.launch.slurm import options, script
from hangwatch.model.settings import Settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

MAX_SCRIPT_BYTES = 16 * 2**20
# The value of these options may be the name of a script, yet it is not the job's script.
_NAME_FILES = ("-J", "--job-name", "--comment", "-i", "--input")
# Each of these has the length of its shortest abbreviation.
_ONLY_PRINTS = {"--help": 4, "--usage": 5, "--version": 6, "-h": 2, "-u": 2, "-V": 2}


def submit(command: list[str], settings: Settings) -> int:
    """Submit the job, and return sbatch's exit status, or -N if signal N ended it.

    A command line that looks wrong is passed on unchanged, so that sbatch gives its own error.
    """
    program, args = command[0], command[1:]
    if settings.out is not None:
        settings = replace(settings, out=str(out_folder(settings.out)))
    nesting.warn_of_dropped_flags(settings)
    given, index = options.parse("sbatch", args)
    if any(option.means(*name) for option in given for name in _ONLY_PRINTS.items()):
        return _run(command, None)
    wraps = [option for option in given if option.means("--wrap", 4)]
    if wraps and index == len(args):
        rest = [word for i, word in enumerate(args) if not any(w.start <= i < w.end for w in wraps)]
        text = os.fsencode(f"#!/bin/sh\n{wraps[-1].value or ''}\n")
        return _run([program, *rest], script.wrap(text, "wrap", settings))
    found = _script_at(args[index]) if index < len(args) else None
    # The script may have been mistaken for the value of an unknown flag, such as a plug-in's.
    doubtful = (o.end - 1 for o in given if o.end - o.start == 2 and o.name not in _NAME_FILES)
    for place in () if found or wraps else doubtful:
        if os.path.isfile(args[place]) and (found := _script_at(args[place])):
            index = place
            break
    if index == len(args):
        text = _read(0)
        return _run(command, script.wrap(text, "sbatch", settings) if text[:2] == b"#!" else text)
    if found is None or wraps:
        status = _run(command, None)
        if status == 0:
            say(f"this job runs unwatched: {args[index]} was not found to be its script")
        return status
    path, text = found
    with _temporary_copy(path, script.wrap(text, path.name, settings)) as copy:
        return _run([program, *args[:index], copy, *args[index + 1 :]], None, copy)


def _read(file: str | int) -> bytes:
    with open(file, "rb", closefd=file != 0) as source:
        text = source.read(MAX_SCRIPT_BYTES + 1)
    if len(text) > MAX_SCRIPT_BYTES:
        raise HangwatchError("the script is over 16 MiB; keep its data in a file of its own")
    return text


def _script_at(word: str) -> tuple[Path, bytes] | None:
    """Find and read a script as sbatch does: in the working directory, then on PATH."""
    path = word if os.path.exists(word) else shutil.which(word, os.R_OK)
    with contextlib.suppress(OSError):
        if path is not None and (text := _read(path)).startswith(b"#!"):
            return Path(path), text
    return None


@contextlib.contextmanager
def _temporary_copy(original: Path, copy: bytes) -> Iterator[str]:
    """Write the wrapped script to a temporary file, if possible next to the original.

    Some scripts find their own folder from the path in `scontrol show job`, which will be this
    file's.
    """
    with contextlib.ExitStack() as stack:
        for folder in (original.parent, None):
            with contextlib.suppress(OSError):
                name = f".{original.name[:100]}.hangwatch-"
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=name, dir=folder))
                file.write(copy)
                file.flush()
                break
        else:
            raise HangwatchError(f"cannot write beside {original}, nor in TMPDIR; make room")
        yield file.name


def _run(command: list[str], text: bytes | None, copy: str | None = None) -> int:
    """Run sbatch with `text` on its stdin. The file `copy` is removed even if this is killed."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the copy is removed
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    stdin = None if text is None else subprocess.PIPE
    try:
        sbatch = subprocess.Popen(command, stdin=stdin, close_fds=False)
    except OSError as error:
        raise spawning.failure(command[0], error.errno) from None
    with sbatch, contextlib.ExitStack() as stack:
        stack.callback(sbatch.kill)
        with contextlib.suppress(OSError):
            if copy is not None:  # With --wait, the copy exists for as long as the job runs.
                cleanup = CleanupProcess([Path(copy)])
                stack.callback(cleanup.stop)
                cleanup.wait_for(sbatch.pid)
        sbatch.communicate(text)
    return sbatch.returncode
