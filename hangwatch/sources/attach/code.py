"""Tells the user's code from libraries by the stacks alone, as the agent does by the modules."""

import os
import re
from collections.abc import Iterable

from hangwatch.agent.places import FRAMEWORKS, CodeMap
from hangwatch.sources.attach.processes import Entry

_STANDARD = re.compile(r".*?/lib(64)?/python3\.\d+t?/")
_PACKAGE = re.compile(r".*/(site|dist)-packages/[^/]+/?")
_FRAMEWORK = re.compile(rf".*?/({'|'.join(FRAMEWORKS)})/(\1/)?")


def survey(entry: Entry, main: list[str], files: Iterable[str], root: str) -> CodeMap:
    """`main` has the files of the main thread's frames, outermost first."""
    own = [file for file in main if not file.startswith("<") and not _is_standard(file)]
    own = [file for file in own if not file.endswith("/torch/multiprocessing/spawn.py")]
    # A console script only calls a function of the package that it stands for.
    entries = own[: 2 if own and os.path.dirname(own[0]).endswith("/bin") else 1]
    user = [found[0] for file in entries if (found := _PACKAGE.match(file))]
    user += ["<string>"] if "-c" in entry.argv[:3] and not entry.spawned else []
    library = set()
    for file in set(files):
        if found := _STANDARD.match(file):
            library.add(found[0])
        elif (found := _FRAMEWORK.match(file)) and _is_release(root + found[0]):
            library |= set() if any(e.startswith(found[0]) for e in entries) else {found[0]}
    return CodeMap(user, sorted(library))


def _is_standard(file: str) -> bool:
    return bool(_STANDARD.match(file)) and not _PACKAGE.match(file)


def _is_release(folder: str) -> bool:
    """As against a package of the user's with a framework's name, such as `datasets`."""
    try:
        with open(f"{folder}__init__.py", "rb") as file:
            return b"__version__" in file.read(2**18)
    except (OSError, ValueError):
        return False
