"""Builds and reads the copy of a batch script that is submitted in its place.

The copy has four parts: the script's opening comments, where sbatch reads the directives; a few
lines that start the supervisor; the settings; and the script itself, byte for byte. A copy may wait
in the queue while hangwatch is upgraded, so `unwrap` must keep reading older ones.
"""

import binascii
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangwatch.agent.discovery import helper_command
from hangwatch.model.settings import Settings
from hangwatch.report import files
from hangwatch.runtime.secret import SECRET_FILE
from hangwatch.runtime.stderr import say

_SETTINGS = b"# hangwatch 1 "  # 1 is the version of the copy's layout.
_OPENING = re.compile(rb"(?:[ \t]*(?:#[^\n]*)?\n)*")
_START = """\
if {check} 2>/dev/null; then exec {supervisor} "$0" "$@"; fi
echo "hangwatch: this job runs unwatched: cannot run" {python} "on this node" >&2
script=$(mktemp) && tail -c {size} "$0" >"$script" || exit
trap 'rm -f "$script"' EXIT
{interpreter} "$script" "$@"
exit
"""


def interpreter(script: bytes) -> list[str]:
    """Return the #! line as the kernel reads it: a program, and at most one argument."""
    return os.fsdecode(script[2:].partition(b"\n")[0]).strip().split(None, 1) or ["/bin/sh"]


def _save_url(url: str) -> str:
    """Save a webhook's URL in a private file, and return the file's path.

    The URL is a secret, and Slurm may keep a job's script and show it to others.
    """
    name = f"webhook-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    try:
        path = Path(SECRET_FILE).expanduser().with_name(name)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        files.write(path, url.encode())
    except (OSError, RuntimeError):
        return name  # The job may still find the URL in its environment.
    return str(path)


def _load_url(path: str) -> str | None:
    try:
        return Path(path).read_text()
    except OSError:
        if url := os.environ.get("HANGWATCH_NOTIFY_URL"):
            return url
    say(f"no webhook is called: cannot read {path}; set HANGWATCH_NOTIFY_URL when you submit")
    return None


def wrap(script: bytes, name: str, settings: Settings) -> bytes:
    """Return the copy to submit. `name` is the job's name, unless the script sets its own."""
    if settings.notify_url is not None:
        settings = replace(settings, notify_url=_save_url(settings.notify_url))
    module = "hangwatch.launch.slurm.supervisor"
    check = helper_command(module)
    check[2] = check[2].rpartition(";")[0]  # This imports the module without calling main.
    start = _START.format(
        check=shlex.join(check),
        supervisor=shlex.join(helper_command(module)),
        python=shlex.quote(sys.executable),
        size=len(script),
        interpreter=shlex.join(interpreter(script)),
    )
    opening = _OPENING.match(script.partition(b"\n")[2] + b"\n")
    quoted = re.sub(r'(["\\])', r"\\\1", name).replace("\n", " ")
    # Prefer bash, because dash drops exported functions, such as `module`.
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    return b"".join(
        (
            os.fsencode(f'#!{shell}\n#SBATCH --job-name="{quoted}"\n'),
            opening[0] if opening else b"",
            os.fsencode(start),
            _SETTINGS + binascii.b2a_base64(msgspec.json.encode((len(script), settings))),
            script,
        )
    )


def unwrap(copy: bytes) -> tuple[bytes, Settings]:
    """Return the original script and the settings that `wrap` put into a copy."""
    line = copy.partition(b"\nexit\n" + _SETTINGS)[2].partition(b"\n")[0]
    size, settings = msgspec.json.decode(binascii.a2b_base64(line), type=tuple[int, Settings])
    if settings.notify_url is not None:
        settings = replace(settings, notify_url=_load_url(settings.notify_url))
    return copy[len(copy) - size :], settings
