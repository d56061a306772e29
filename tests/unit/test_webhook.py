"""What a webhook is sent, and what is done about its answers."""

import json
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hangwatch.coordinator import webhook


class Hook(BaseHTTPRequestHandler):
    """Gives its server's `answers` in turn, and then keeps giving the last."""

    def do_POST(self):
        answers = self.server.answers
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.got.append((self.command, self.path, body))
        status, headers = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value.format(port=self.server.server_port))
        self.end_headers()

    do_GET = do_POST


@pytest.fixture
def post(monkeypatch):
    """Return a function that posts to a server, and returns the failure, requests and pauses."""
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Hook) as server:

        def run(*answers):
            server.answers, server.got, pauses = list(answers), [], []
            url = f"http://127.0.0.1:{server.server_port}/T0KEN"
            failure = webhook.post(url, b"report", 60, pauses.append)
            assert "T0KEN" not in failure
            return failure, server.got, pauses

        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield run
        server.shutdown()


OK = (200, {})
POSTED = ("POST", "/T0KEN", b"report")


def test_a_busy_server_is_tried_again_when_it_asks(post):
    answers = (500, {}), (429, {"Retry-After": "7"}), (503, {"Retry-After": "soon"}), OK
    assert post(*answers) == ("", [POSTED] * 4, [0.5, 7, 2])


def test_it_may_ask_by_a_date(post):
    _, _, [pause_s] = post((429, {"Retry-After": formatdate(time.time() + 50, usegmt=True)}), OK)
    assert 2 < pause_s <= 50


@pytest.mark.parametrize(
    ("answer", "posts"),
    [
        ((502, {}), webhook.MAX_POSTS),
        ((429, {"Retry-After": "nan"}), webhook.MAX_POSTS),
        ((429, {"Retry-After": "3600"}), 1),
        ((404, {}), 1),
    ],
)
def test_the_attempts_are_bounded(post, answer, posts):
    failure, got, _ = post(answer)
    assert f"answered {answer[0]}" in failure and len(got) == posts


@pytest.mark.parametrize("status", [301, 307, 308])
def test_the_body_follows_a_webhook_that_has_moved(post, status):
    failure, got, _ = post((status, {"Location": "/new"}), OK)
    assert (failure, got) == ("", [POSTED, ("POST", "/new", b"report")])


@pytest.mark.parametrize(
    "answer",
    [
        (302, {"Location": "/login?next=T0KEN"}),
        (303, {"Location": "/done"}),
        (307, {"Location": "http://localhost:{port}/T0KEN"}),  # this server, by another name
        (307, {}),
    ],
)
def test_any_other_redirect_is_a_failure(post, answer):
    failure, got, _ = post(answer, OK)
    assert "a redirect that is not followed" in failure and got == [POSTED]


def test_so_are_endless_redirects(post):
    failure, got, _ = post((307, {"Location": "deeper/"}))
    assert "redirect" in failure and len(got) == webhook.MAX_POSTS


@pytest.mark.parametrize("filling", ["&", "<", "@", "```", "x<y\n"])
@pytest.mark.parametrize("shift", range(5))
def test_the_escaped_text_fits_and_no_escape_is_cut(filling, shift):
    long = "x" * shift + filling * 5000
    headline = long.replace("\n", "")
    text = json.loads(webhook.body(f"{headline}\n{long}", job=headline))["text"]
    assert 3000 < len(text) <= 4000 and text.count("```") == 2 and text.endswith("...\n```")
    assert not re.search("<|>|&(?!amp;|lt;|gt;)|@(?!\N{ZERO WIDTH SPACE})", text)


def test_a_short_report_is_sent_whole():
    sent = webhook.body("HANG\n\n  a < b\n", job="job 7")
    assert json.loads(sent) == {"text": "HANG (job 7)\n```\n  a &lt; b\n```"}
