"""Passes an incident to the user's `--notify-command` and `--notify-url`.

Each delivery runs in a process of its own, so a slow server delays nothing, and a delivery can
outlive the coordinator.
"""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from hangwatch.agent.discovery import helper_command
from hangwatch.coordinator import webhook
from hangwatch.model import Incident
from hangwatch.model.settings import Settings
from hangwatch.report import files, text

LIMIT_S = 60
# Slurm and containers end what a job leaves behind, so a message gets this head start.
_HEAD_START_S = 2.0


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
            body = webhook.body(text.render(incident, path), self._job)
            self._start(_Delivery("--notify-url", url, body))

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
    def give_up(*_: object) -> None:
        raise TimeoutError(errno.ETIMEDOUT, f"no answer within {LIMIT_S} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(LIMIT_S + 1)  # A server may answer one byte at a time.
    return webhook.post(delivery.target, delivery.body, LIMIT_S)


def main() -> None:
    """Make the delivery that is described on stdin, and write any failure to stdout."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    delivery = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Delivery)
    failure = _post(delivery) if delivery.option == "--notify-url" else _run_command(delivery)
    with contextlib.suppress(OSError):
        os.write(1, failure.encode())
