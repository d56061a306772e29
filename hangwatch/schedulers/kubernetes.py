"""Kubernetes, which runs each node of a job as a pod, and shows why a container has ended.

It is no `Scheduler`, because a pod can neither ask for the queue nor requeue its job. The pods find
each other through torchrun, which reads the `PET_*` variables that Kubeflow sets.
"""

import contextlib
import os

_DEFAULT_LOG = "/dev/termination-log"  # The kubelet mounts a file here, in every container.
MAX_MESSAGE_BYTES = 4096
_CUT = b"\n[cut short; the pod's log has the rest]\n"


def termination_log(given: str | None) -> str | None:
    """Return the file for the container's termination message, or None outside a pod."""
    path = os.path.abspath(given or _DEFAULT_LOG)
    return path if os.path.isfile(path) else None


def shortened(text: str) -> str:
    """Return the first lines that fit into a message. The kubelet would keep the last instead."""
    data = text.encode(errors="backslashreplace")
    if len(data) > MAX_MESSAGE_BYTES:
        data = data[: MAX_MESSAGE_BYTES - len(_CUT)].rsplit(b"\n", 1)[0] + _CUT
    return data.decode(errors="ignore")


def write_message(path: str | None, text: str) -> None:
    """Replace the termination message. The file is a mount point, so it is written in place."""
    if path is not None:
        with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
            file.write(text)
