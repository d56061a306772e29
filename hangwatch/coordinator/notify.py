"""Tells the user's command and webhook of an incident, from processes that nothing waits for."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from hangwatch.agent.discovery import helper_command
from hangwatch.model import Incident
from hangwatch.model.settings import Settings
from hangwatch.report import files, text

LIMIT_S = 60
# Slurm and containers end what a job leaves behind, so a message gets this head start.
_HEAD_START_S = 2.0
_MAX_TEXT = 3500


class _Errand(msgspec.Struct):
    option: str
    target: str
    body: bytes


class Notifier:
    def __init__(self, settings: Settings, job: str, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._job = job
        self._say = say
        self._under_way: list[tuple[threading.Thread, float]] = []

    def send(self, incident: Incident, path: str | None) -> None:
        if command := self._settings.notify_command:
            self._start(_Errand("--notify-command", command, files.as_json(incident)))
        if url := self._settings.notify_url:
            self._start(_Errand("--notify-url", url, webhook_body(incident, self._job, path)))

    def _start(self, errand: _Errand) -> None:
        thread = threading.Thread(target=self._run, args=(errand,), daemon=True)
        thread.start()
        self._under_way = [entry for entry in self._under_way if entry[0].is_alive()]
        self._under_way.append((thread, time.monotonic()))

    def _run(self, errand: _Errand) -> None:
        try:
            # Through standard input, since a command line would show the URL to every user.
            complaint = subprocess.run(
                helper_command(__name__),
                input=msgspec.msgpack.encode(errand),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ).stdout.decode(errors="replace")
        except OSError as error:
            complaint = str(error.strerror)
        if complaint:
            self._say(f"{errand.option} failed: {complaint}")

    def linger(self) -> None:
        for thread, began_at in list(self._under_way):
            thread.join(max(0.0, began_at + _HEAD_START_S - time.monotonic()))


def webhook_body(incident: Incident, job: str, path: str | None) -> bytes:
    headline, _, rest = text.render(incident, path).partition("\n")
    rest = rest.strip("\n")
    rest = rest if len(rest) <= _MAX_TEXT else rest[:_MAX_TEXT].rpartition("\n")[0] + "\n  ..."
    message = f"{_inert(f'{headline[:400]} ({job})')}\n```\n{_inert(rest)}\n```"
    return msgspec.json.encode({"text": message})


def _inert(user_text: str) -> str:
    """Neither a link, nor a mention, nor the end of the code block."""
    for char, stand_in in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("```", "'''")):
        user_text = user_text.replace(char, stand_in)
    return user_text.replace("@", "@\N{ZERO WIDTH SPACE}")


def _run_command(errand: _Errand) -> str:
    child = subprocess.Popen(
        errand.target,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        child.communicate(errand.body, LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return f"it was ended after {LIMIT_S} s"
    return f"it ended with status {child.returncode}; try it by hand" if child.returncode else ""


def _post(errand: _Errand) -> str:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    signal.alarm(LIMIT_S + 1)  # A server may answer one byte at a time.
    headers = {"Content-Type": "application/json", "User-Agent": "hangwatch"}
    try:
        urlopen(Request(errand.target, errand.body, headers), timeout=LIMIT_S).close()
    except HTTPError as error:
        return f"the server answered {error.code}; check the URL"
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)  # Its text may quote the URL.
        cause = getattr(reason, "strerror", None) or type(reason).__name__
        return f"{cause}; if this node has no internet, send mail with --notify-command"
    return ""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    errand = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Errand)
    complaint = _post(errand) if errand.option == "--notify-url" else _run_command(errand)
    with contextlib.suppress(OSError):
        os.write(1, complaint.encode())
