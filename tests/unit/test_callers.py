"""Which thread, and which line, the agent records for a call."""

import _thread
import sys
import threading
from types import SimpleNamespace

import pytest

from hangwatch.agent import backward, callers
from hangwatch.agent.identity import RankIdentity
from hangwatch.agent.progress import ProgressTracker
from hangwatch.agent.rank import RankAgent
from hangwatch.node.journal import JournalReader


@pytest.fixture
def agent(tmp_path):
    """A rank whose `call` records a call, and whose `threads` lists who made each."""
    endpoint = SimpleNamespace(main_thread=threading.get_ident())
    rank = RankAgent(str(tmp_path), ProgressTracker(), endpoint, RankIdentity("job", 0, 2))
    channel = rank.channel("group", "0", [0, 1], label="default", backend="gloo")
    reader = JournalReader(next(tmp_path.glob("*.journal")))

    def call(frame=None):
        site = rank.site(frame or sys._getframe())
        rank.journal.issue(channel, site, rank.journal.name("barrier"))

    def sites():
        return [reader.sites[made.site] for made in reader.recent_calls(100)]

    yield SimpleNamespace(
        call=call, sites=sites, threads=lambda: [site.thread for site in sites()], rank=rank
    )
    reader.close()
    callers.origins.clear()


def run(name, target):
    thread = threading.Thread(target=target, name=name)
    thread.start()
    thread.join()


def run_natively(target):
    done = threading.Event()
    _thread.start_new_thread(lambda: (target(), done.set()), ())
    assert done.wait(60)


def test_calls_from_one_line_belong_to_the_threads_that_made_them(agent):
    agent.call()
    run("saver", agent.call)
    run("metrics", agent.call)
    agent.call()
    assert agent.threads() == [None, "saver", "metrics", None]


def test_a_native_thread_calls_for_the_thread_that_asked_for_the_backward_pass(agent):
    def train():
        backward.begins(sys._getframe())
        run_natively(agent.call)
        backward.ends()

    train()
    run("trainer", train)
    run_natively(agent.call)
    assert agent.threads() == [None, "trainer", None]


def test_a_thread_for_every_step_does_not_fill_the_journal(agent, monkeypatch):
    monkeypatch.setattr(callers, "MAX_NAMED_SITES", 2)
    for name in "abcda":
        run(name, agent.call)
    assert agent.threads() == ["a", "b", "", "", "a"]


def test_a_thread_without_the_users_code_gets_the_line_that_started_it(agent):
    thread = threading.Thread(target=lambda: agent.call(sys._getframe(1)), name="saver")
    callers.note_start(thread, agent.rank.code.is_user)
    line = sys._getframe().f_lineno - 1
    thread.start()
    thread.join()
    [site] = agent.sites()
    assert (site.stack[0][:2], site.stack[1][2]) == ((__file__, line), "run")
