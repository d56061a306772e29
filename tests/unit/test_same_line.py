"""A rank is in a call if its frames show that, and not because it is on the call's line."""

import pytest
from msgspec.structs import replace
from states import blamed, channel, reported, snapshot, state

WORLD = channel(range(2))


def on_the_line(rank, code, calling):
    found = state(rank, [(WORLD, "all_reduce", 10)])
    frame = replace(found.calls[0].site[0], code=code)
    found.calls = [replace(found.calls[0], site=(frame,))]
    found.process.main.stack, found.process.main.calling = (frame,), calling
    return found


@pytest.mark.parametrize(
    ("code", "calling", "kind"),
    [
        ("dist.all_reduce(x); time.sleep(999)", "sleep", "all_stalled"),
        ("dist.all_reduce(x) or lock.acquire()", None, "all_stalled"),
        ("dist.all_reduce(x, async_op=True).wait(); time.sleep(999)", "sleep", "all_stalled"),
        ("dist.all_reduce(x, async_op=True).wait(); time.sleep(1)", "wait", "communication_stall"),
        ("dist.all_reduce(x, async_op=True).wait()", None, "communication_stall"),
        ("extension.allreduce_all(x)", "allreduce_all", "communication_stall"),
    ],
)
def test_what_the_innermost_frame_calls_decides(code, calling, kind):
    states = [on_the_line(rank, code, calling) for rank in range(2)]
    assert reported(snapshot(*states, overdue=True)).kind == kind


def test_a_rank_that_sleeps_after_the_call_is_blamed_by_one_that_has_gone_on():
    sleeper = on_the_line(0, "dist.all_reduce(x); time.sleep(999)", "sleep")
    waiter = state(1, [(WORLD, "all_reduce", 10)] * 2)
    incident = reported(snapshot(sleeper, waiter, overdue=True))
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(0, 10)])
