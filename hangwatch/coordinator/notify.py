"""Passes an incident to the user's `--notify-command` and `--notify-url`.

Each delivery runs in a process of its own, so a slow server delays nothing, and a delivery can
outlive the coordinator.
"""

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


class _Delivery(msgspec.Struct):
    option: str
    target: str
    body: bytes


class Notifier:
    """Starts deliveries, and prints one line for each that fails."""

    def __init__(self, settings: Settings, job: str, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._job = job
        self._say = say
        self._under_way: list[tuple[threading.Thread, float]] = []

    def send(self, incident: Incident, path: str | None) -> None:
        if command := self._settings.notify_command:
            self._start(_Delivery("--notify-command", command, files.as_json(incident)))
        if url := self._settings.notify_url:
            self._start(_Delivery("--notify-url", url, webhook_body(incident, self._job, path)))

    def _start(self, delivery: _Delivery) -> None:
        thread = threading.Thread(target=self._run, args=(delivery,), daemon=True)
        thread.start()
        self._under_way = [entry for entry in self._under_way if entry[0].is_alive()]
        self._under_way.append((thread, time.monotonic()))

    def _run(self, delivery: _Delivery) -> None:
        try:
            # Through standard input, since a command line would show the URL to every user.
            failure = subprocess.run(
                helper_command(__name__),
                input=msgspec.msgpack.encode(delivery),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ).stdout.decode(errors="replace")
        except OSError as error:
            failure = str(error.strerror)
        if failure:
            self._say(f"{delivery.option} failed: {failure}")

    def wait_briefly(self) -> None:
        """Give the deliveries under way their head start, before the coordinator exits."""
        for thread, began_at in list(self._under_way):
            thread.join(max(0.0, began_at + _HEAD_START_S - time.monotonic()))


def webhook_body(incident: Incident, job: str, path: str | None) -> bytes:
    """Return the incident as a Slack-style message, cut to fit."""
    headline, _, rest = text.render(incident, path).partition("\n")
    rest = rest.strip("\n")
    rest = rest if len(rest) <= _MAX_TEXT else rest[:_MAX_TEXT].rpartition("\n")[0] + "\n  ..."
    message = f"{_escape(f'{headline[:400]} ({job})')}\n```\n{_escape(rest)}\n```"
    return msgspec.json.encode({"text": message})


def _escape(user_text: str) -> str:
    """Escape the text, so that it cannot become a link, a mention or the end of a code block."""
    for char, stand_in in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("```", "'''")):
        user_text = user_text.replace(char, stand_in)
    return user_text.replace("@", "@\N{ZERO WIDTH SPACE}")


def _run_command(delivery: _Delivery) -> str:
    child = subprocess.Popen(
        delivery.target,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        child.communicate(delivery.body, LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return f"it was ended after {LIMIT_S} s"
    return f"it ended with status {child.returncode}; try it by hand" if child.returncode else ""


def _post(delivery: _Delivery) -> str:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    signal.alarm(LIMIT_S + 1)  # A server may answer one byte at a time.
    headers = {"Content-Type": "application/json", "User-Agent": "hangwatch"}
    try:
        urlopen(Request(delivery.target, delivery.body, headers), timeout=LIMIT_S).close()
    except HTTPError as error:
        return f"the server answered {error.code}; check the URL"
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)  # Its text may quote the URL.
        cause = getattr(reason, "strerror", None) or type(reason).__name__
        return f"{cause}; if this node has no internet, send mail with --notify-command"
    return ""


def main() -> None:
    """Make the delivery that is described on stdin, and write any failure to stdout."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    delivery = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Delivery)
    failure = _post(delivery) if delivery.option == "--notify-url" else _run_command(delivery)
    with contextlib.suppress(OSError):
        os.write(1, failure.encode())
