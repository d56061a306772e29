"""Words a report as a Slack-style message, and posts it.

A webhook's URL is its password, so no text that this module returns holds any part of it.
"""

import re
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import msgspec

# These count escaped characters. Together they stay under the 4,000 at which Slack splits a text.
_MAX_HEADLINE, _MAX_JOB, _MAX_REPORT = 400, 80, 3500
_ESCAPES = (
    *(("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")),
    *(("```", "'''"), ("@", "@\N{ZERO WIDTH SPACE}")),
)
_HALF_AN_ESCAPE = re.compile(r"(&[a-z]*|@)\Z")
MAX_POSTS = 6
_FIRST_PAUSE_S = 0.5
# 302 and 303 ask for a GET, and often lead to a login page that would accept anything.
_MOVED = (301, 307, 308)


class _Answer(NamedTuple):
    status: int
    location: str
    retry_after: str


def body(report: str, job: str) -> bytes:
    """Return the message for a report whose first line is its headline, cut to fit."""
    headline, _, rest = report.partition("\n")
    rest = _fit(rest.strip("\n"), _MAX_REPORT)
    message = f"{_fit(headline, _MAX_HEADLINE)} ({_fit(job, _MAX_JOB)})\n```\n{rest}\n```"
    return msgspec.json.encode({"text": message})


def _fit(user_text: str, limit: int) -> str:
    """Escape the text, so that it cannot become a link, a mention or the end of a code block.

    If it is then too long, cut it: after a line if one ends near the limit.
    """
    for plain, escaped in _ESCAPES:
        user_text = user_text.replace(plain, escaped)
    if len(user_text) <= limit:
        return user_text
    kept = user_text[: limit - len("...")]
    end = kept.rfind("\n", limit // 2) + 1
    return (kept[:end] or _HALF_AN_ESCAPE.sub("", kept)) + "..."


def post(url: str, data: bytes, limit_s: float, sleep: Callable[[float], None] = time.sleep) -> str:
    """Post the data, and again while the server is busy. Return why that failed, or else ""."""
    from http.client import HTTPException

    deadline, pause_s = time.monotonic() + limit_s, _FIRST_PAUSE_S
    try:
        for posts in range(1, MAX_POSTS + 1):
            answer = _post_once(url, data, limit_s)
            said = f"the server answered {answer.status}"
            if 200 <= answer.status < 300:
                return ""
            if 300 <= answer.status < 400:
                target = urljoin(url, answer.location)
                if answer.status not in _MOVED or posts == MAX_POSTS or not _is_near(url, target):
                    return f"{said}, a redirect that is not followed; give the webhook's final URL"
                url = target
            elif answer.status == 429 or answer.status >= 500:
                wait_s = max(pause_s, _seconds(answer.retry_after))
                if posts == MAX_POSTS or time.monotonic() + wait_s >= deadline:
                    break
                sleep(wait_s)
                pause_s *= 2
            else:
                return f"{said}; check the URL"
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)  # Its text may quote the URL.
        cause = getattr(reason, "strerror", None) or type(reason).__name__
        return f"{cause}; if this node has no internet, send mail with --notify-command"
    return f"{said} to attempt {posts}, the last one; it is busy or down, so the message is lost"


def _post_once(url: str, data: bytes, limit_s: float) -> _Answer:
    from urllib import request

    # The default opener would follow a redirect with a GET, which has no body.
    opener = request.OpenerDirector()
    handlers = (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler)
    for handler in (*handlers, request.UnknownHandler):
        opener.add_handler(handler())
    headers = {"Content-Type": "application/json", "User-Agent": "hangwatch"}
    with opener.open(request.Request(url, data, headers), timeout=limit_s) as response:
        header = response.headers.get
        return _Answer(response.status, header("Location", ""), header("Retry-After", ""))


def _is_near(url: str, target: str) -> bool:
    """Return whether `target` is another place on the same server, or that server's HTTPS port."""
    old, new = urlsplit(url), urlsplit(target)
    same = (new.scheme, new.port) == (old.scheme, old.port)
    secured = (old.scheme, new.scheme) == ("http", "https")
    return target != url and new.hostname == old.hostname and (same or secured)


def _seconds(retry_after: str) -> float:
    """Return the pause that a Retry-After header asks for, in seconds or by a date, or else 0."""
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return 0.0
