"""The outcome of one check, and how the checks run a program."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

PATIENCE_S = 30.0


class Check(NamedTuple):
    # `limited`: hangwatch works, and knows less. `broken`: it cannot watch at all.
    # `absent`: a thing that not every job needs is not here.
    level: Literal["ok", "absent", "limited", "broken"]
    text: str


class Failed(Exception):
    pass


def output_of(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    limit_s: float = PATIENCE_S,
) -> tuple[str, str]:
    """Its stdout and stderr."""
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=limit_s,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"no answer in {limit_s:.0f} s") from None
    except OSError as error:
        raise Failed(error.strerror) from None
    if done.returncode != 0:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise Failed(said[-1][:200] if said else f"status {done.returncode}")
    return done.stdout, done.stderr
