"""Takes the labels off a line, which launchers put there to say who wrote it."""

import re
from typing import NamedTuple


class Writer(NamedTuple):
    """Who wrote a line, as far as its labels and the name of its file tell."""

    origin: str = ""  # its file, or the folder of its launcher's files
    task: int | None = None  # of srun or mpirun: a rank, or else a launcher of several
    host: str = ""
    local: int | None = None  # its rank within its node
    pid: int | None = None

    @property
    def node(self) -> "Writer":
        """What it shares with the launcher that started it."""
        return self._replace(local=None, pid=None)


class Line(NamedTuple):
    """A line's text after its labels."""

    writer: Writer
    tag: int | None  # the N of `[rankN]:`
    text: str

    @property
    def rank(self) -> int | None:
        """The rank in the world, if torch itself wrote the tag.

        `torchrun --tee --role rank` writes the same tag with the local rank, but adds no space.
        """
        return self.tag if _AFTER_TORCHS_TAG.match(self.text) else None


_AFTER_TORCHS_TAG = re.compile(r" (?! what\(\))|\[?[IWEF][0-9 ]")
_POD = re.compile(r"\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\] ")  # kubectl logs --prefix
_TIME = r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) (?:std(?:out|err) [FP] )?)?"
_LABELS = re.compile(
    f"(?:{_POD.pattern})?"
    + _TIME  # kubectl logs --timestamps, and the container runtime's own files
    + r"(?: {0,6}(?P<task>\d{1,6}):(?: |$)"  # srun -l
    r"|\[[\w.@-]{1,99},(?P<mpi>\d{1,6})\] ?<std(?:out|err)>:"  # mpirun --tag-output
    # pdsh. The names of exceptions, programs and metrics also end in a colon.
    r"|(?!(?:srun|slurmstepd[\w.-]{0,63}|wandb|warning|info|step|iter|iteration|epoch|batch|loss"
    r"|[\w.]{0,63}(?:[Ee]rror|timeout)):)"
    r"(?P<host>[a-z0-9][a-z0-9_.-]{0,99}|[A-Z][A-Za-z_-]{0,40}\d[\w-]{0,20}):(?: |$))?"
    r"(?:\([^()]{0,200}?pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]{1,45}))?\) )?"  # Ray
    r"(?:\[(?!rank\d{1,6}\]:(?!\[rank))[a-z_]{1,30}(?P<local>\d{1,4})\]:)?"  # torchrun --tee
    r"(?:\[rank(?P<tag>\d{1,6})\]:)?"
)
_MPI_TAG = re.compile(r"\[[\w.@-]{1,99},\d{1,6}\] ?<std(?:out|err)>:")
# Where one process has written into the middle of another's line.
_GLUED = re.compile(r"(?=\[rank\d{1,6}\]:)")


def pod(text: str) -> str:
    """Return the name of the Kubernetes pod in a line's label, or the empty string."""
    found = _POD.match(text)
    return found["pod"] if found else ""


def split(text: str, file: Writer) -> list[Line]:
    """Return the line without its labels, as several if the output of ranks has run together."""
    if "<std" in text and (tags := _MPI_TAG.findall(text)):
        # mpirun tags each write. Pieces of several ranks are useless, but for the last of them.
        pieces = _MPI_TAG.split(text)
        text = tags[-1] + ("".join(pieces) if len(set(tags)) == 1 else pieces[-1])
    found = _LABELS.match(text)
    assert found is not None  # Every label is optional.
    pod, task, mpi, host, pid, ip, local, tag = found.groups()
    writer = file
    if pod or task or mpi or host or pid or local:
        writer = Writer(
            file.origin,
            int(task or mpi) if task or mpi else file.task,
            pod or host or ip or "",
            int(local) if local else file.local,
            int(pid) if pid else None,
        )
    text = text[found.end() :]
    own, *glued = _GLUED.split(text) if "[rank" in text else (text,)
    lines = [Line(writer, int(tag) if tag else None, own)]
    for part in glued:
        number, _, rest = part.removeprefix("[rank").partition("]:")
        lines.append(Line(writer.node, int(number), rest))
    return lines
