"""Finds where the options of sbatch or srun end, and the script or the command begins.

The tables list the flags, which need no value. An optional value counts only after `=`, so such an
option is a flag too. Any other option is assumed to take a value. The flags are those of
`slurm_opt.c` from Slurm 20.11 to 26.05, and those of the Pyxis plug-in.
"""

from typing import Literal, NamedTuple

_SHARED_FLAGS = """
    consolidate-segments contiguous exclusive help hold immediate nice no-kill oom-kill-step
    overcommit oversubscribe parsable propagate quiet reboot resv-ports share spread-job
    spread-segments stepmgr test-only usage use-min-nodes verbose version x11
    container-entrypoint container-entrypoint-log container-mount-home container-readonly
    container-remap-root container-writable no-container-entrypoint no-container-mount-home
    no-container-remap-root
"""
_FLAGS = {
    "sbatch": "external get-user-env ignore-pbs no-requeue requeue wait",
    "srun": """async bcast compress debugger-test disable-status exact external-launcher interactive
        kill-on-bad-exit label multi-prog no-allocate overlap preserve-env pty quit-on-interrupt
        send-libs unbuffered wait-for-children whole""",
}
# These take a value, and begin like a flag. An abbreviation of both is refused by a Slurm that has
# both, and means this option to an older one.
_VALUED = {
    "sbatch": "constraint container-id extra-node-info reservation",
    "srun": "constraint container-id extra-node-info partition wait",
}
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
    options: list[SlurmOption] = []
    index = 0
    while index < len(args) and args[index] != "--":
        word, value = args[index], None
        if word.startswith("--"):
            word, equals, value = word.partition("=")
            value, needs_next = (
                (value, False) if equals else (None, not _is_flag(program, word[2:]))
            )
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


def _is_flag(program: str, name: str) -> bool:
    """Return whether a long option, which may be abbreviated, leaves the next word alone."""
    flags = (_SHARED_FLAGS + _FLAGS[program]).split()
    if name not in flags and any(other.startswith(name) for other in _VALUED[program].split()):
        return False
    return any(flag.startswith(name) for flag in flags)
