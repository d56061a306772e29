"""Finds where the options of sbatch or srun end, and the script or the command begins.

The tables list the flags, which need no value. Any other option is assumed to take one.
"""

from typing import Literal, NamedTuple

_SHARED_FLAGS = """
    consolidate-segments contiguous exclusive help hold nice no-kill oom-kill-step overcommit
    oversubscribe propagate quiet reboot resv-ports share spread-job spread-segments test-only usage
    use-min-nodes verbose version x11
    container-entrypoint container-entrypoint-log container-mount-home container-readonly
    container-remap-root container-writable no-container-entrypoint no-container-mount-home
    no-container-remap-root
"""
_FLAGS = {
    "sbatch": "external get-user-env ignore-pbs immediate no-requeue parsable requeue stepmgr wait",
    "srun": """bcast compress disable-status exact external-launcher immediate kill-on-bad-exit
        label multi-prog no-allocate overlap preserve-env pty quit-on-interrupt send-libs
        unbuffered wait-for-children""",
}
# These options take a value, although they look like abbreviations of the flags above.
_VALUED = {"sbatch": ("container",), "srun": ("container", "wait")}
_FLAG_LETTERS = {"sbatch": "hHOQsuvVW", "srun": "EhHlOQsuvVXZ"}
_OPTIONAL_LETTERS = {"sbatch": "k", "srun": "IkK"}  # take a value only in the same word


class SlurmOption(NamedTuple):
    """One option on the command line, which occupies `args[start:end]`."""

    name: str  # as written, which may be abbreviated
    value: str | None
    start: int
    end: int

    def means(self, name: str, shortest: int) -> bool:
        """Return whether this is `name`, or an abbreviation of at least `shortest` characters."""
        return len(self.name) >= shortest and name.startswith(self.name)


def parse(program: Literal["sbatch", "srun"], args: list[str]) -> tuple[list[SlurmOption], int]:
    """Return the options, and the index of the script or the command that follows them."""
    flags = [f"--{name}" for name in (_SHARED_FLAGS + _FLAGS[program]).split()]
    options: list[SlurmOption] = []
    index = 0
    while index < len(args) and args[index] != "--":
        word, value = args[index], None
        if word.startswith("--"):
            word, equals, value = word.partition("=")
            is_flag = word[2:] not in _VALUED[program] and any(o.startswith(word) for o in flags)
            value, needs_next = (value, False) if equals else (None, not is_flag)
        elif word.startswith("-") and word != "-":
            rest = word[1:].lstrip(_FLAG_LETTERS[program])
            needs_next = len(rest) == 1 and rest not in _OPTIONAL_LETTERS[program]
        elif word == ":":  # between the parts of a heterogeneous job
            needs_next = False
        else:
            return options, index
        end = min(index + 1 + needs_next, len(args))
        options.append(SlurmOption(word, args[end - 1] if end - index == 2 else value, index, end))
        index = end
    return options, min(index + 1, len(args))
