"""Recognises hangwatch's variables in a copy of an environment, and takes them out.

accelerate appends its whole environment to `.deepspeed_env`, and DeepSpeed exports that file to the
nodes of every later job. hangwatch's variables must stay out of it: some are secrets, and the rest
describe one job only.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_PRIVATE = "_HANGWATCH_"  # Only hangwatch sets these, so they show that a copy is not the user's.
# The entries that the wrapper adds to lists. Another installation's have another beginning.
_ENTRIES = {
    "PYTHONPATH": ("/hangwatch/agent/site", "/hangwatch/agent/site/."),
    "PATH": ("/hangwatch/launch/shell",),
}
_BASH_HOOK = "/hangwatch/launch/shell/keep-pythonpath.bash"


def is_copy(variables: Mapping[str, str]) -> bool:
    """Return whether the variables were copied from the environment of a watched job."""
    return any(name.startswith(_PRIVATE) for name in variables)


def without_ours(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be without hangwatch, and without its settings."""
    kept = {name: _own_value(name, value, variables) for name, value in variables.items()}
    return {name: value for name, value in kept.items() if value is not None}


def _own_value(name: str, value: str, variables: Mapping[str, str]) -> str | None:
    """Return the user's part of one of the variables, or None if there is none."""
    if name.startswith((_PRIVATE, _PRIVATE[1:])):
        return None
    if name == "BASH_ENV" and value.endswith(_BASH_HOOK):
        return variables.get("_HANGWATCH_BASH_ENV") or None
    if name in _ENTRIES:
        entries = [entry for entry in value.split(":") if not entry.endswith(_ENTRIES[name])]
        return ":".join(entries) if entries else None
    return value


def clean_file(path: str) -> bool:
    """Take a watched job's variables out of a file of NAME=VALUE lines. Return whether it had any.

    A file in which the user has put only settings, such as HANGWATCH_SECRET, is left alone.
    """
    path = os.path.realpath(path)
    with open(path, errors="surrogateescape", newline="") as file:
        lines = [line.removesuffix("\n").partition("=") for line in file]
    variables = {name: value for name, _, value in lines}
    if not is_copy(variables):
        return False
    draft = f"{path}.{os.getpid()}.new"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", errors="surrogateescape", newline="") as file:
            for name, equals, value in lines:
                if (own := _own_value(name, value, variables)) is not None:
                    file.write(f"{name}{equals}{own}\n")
        os.chmod(draft, os.stat(path).st_mode)
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    return True
