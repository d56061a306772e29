"""Finds the ranks, looks at them, and says what it makes of that."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread

from hangwatch.report import offline
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.sources.attach import judge, ranks, snapshots, text
from hangwatch.sources.attach.seen import Seen

_SPARE_S = 120.0


def attach(pid: int, duration_s: float, out: str | None, as_json: bool) -> str:
    seen = _in_time(lambda: _observe(pid, duration_s), duration_s + _SPARE_S)
    picture = judge.Picture(seen)
    verdict = judge.judge(picture)
    if verdict is not None:
        return offline.present(verdict, seen.snapshot, out, as_json)
    if not as_json:
        return text.render(picture)
    say(text.headline(picture))  # `null` alone would not tell "no hang" from "cannot tell".
    return "null\n"


def _observe(pid: int, duration_s: float) -> Seen:
    job = ranks.find(pid)
    if job.exited:  # Or the launcher has yet to start them.
        time.sleep(1)
        job = ranks.find(pid)
    if any(entry.is_watched for entry in job.ranks.values()):
        say("this job runs under hangwatch, so `hangwatch status` knows more than attach can")
    return snapshots.observe(job, duration_s)


def _in_time(observe: Callable[[], Seen], limit_s: float) -> Seen:
    """In a thread, since a source file or a lock may lie on the mount that hangs the job."""
    results: SimpleQueue[Seen | Exception] = SimpleQueue()

    def work() -> None:
        try:
            results.put(observe())
        except Exception as error:
            results.put(error)

    Thread(target=work, daemon=True).start()
    try:
        result = results.get(timeout=limit_s)
    except Empty:
        raise HangwatchError(
            "reading the job's files does not return; check the node's mounts, and dmesg"
        ) from None
    if isinstance(result, Exception):
        raise result
    return result
