"""Outlines a child's command line. A report may go to a chat, so it must not carry a password."""

import os
import re

from hangwatch.probes import procfs

_MAX_WORDS, _MAX_LENGTH = 64, 160
_MAX_SUBCOMMANDS = 2
_OPERATORS = ("|", "&&", "||", ";", "&")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9]?[a-z-]{0,12}")
_OPTION = re.compile(r"-[a-zA-Z]{1,3}|--[a-z][a-z-]*")
_PATH = re.compile(r"\.{0,2}/[\w./-]*|[a-z0-9_-]+[./][a-z0-9_./-]*")
_PROGRAM = re.compile(r"[\w./+-]+")
_HIDDEN = "..."


def of_process(pid: int) -> str:
    """Return the outline of a process's command, or "" if it cannot be read."""
    return outline(procfs.read(pid, "cmdline").rstrip("\0").split("\0"))


def outline(arguments: list[str]) -> str:
    """Return the programs, subcommands, options and paths of a command, and hide the rest."""
    if arguments[1:2] == ["-c"] and arguments[0].endswith("sh") and arguments[2:]:
        arguments = arguments[2].split()
    shown: list[str] = []
    command: list[str] = []  # the words since the last operator
    for word in filter(None, arguments[:_MAX_WORDS]):
        text = word if word in _OPERATORS else _shown(word, command)
        command = [] if word in _OPERATORS else [*command, word]
        if text != _HIDDEN or shown[-1:] != [_HIDDEN]:
            shown.append(text)
    line = " ".join(shown)
    return line if len(line) <= _MAX_LENGTH else line[:_MAX_LENGTH] + _HIDDEN


def _shown(word: str, before: list[str]) -> str:
    if not before:
        return os.path.basename(word) if _PROGRAM.fullmatch(word) else _HIDDEN
    if word == ">" or _OPTION.fullmatch(word):
        return word
    if before[-1].startswith("-"):
        return _HIDDEN
    leading = len(before) <= _MAX_SUBCOMMANDS and all(map(_SUBCOMMAND.fullmatch, before[1:]))
    return word if _PATH.fullmatch(word) or (leading and _SUBCOMMAND.fullmatch(word)) else _HIDDEN
