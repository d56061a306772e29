"""How the agent learns that the main thread stands in one call, and which call that is."""

import ctypes
import os
import select
import sys
import threading

import pytest

from hangwatch.agent import instructions, places, stands
from hangwatch.agent.stands import ReturnProbe, StandWatch


class Tensor:
    """Notes what the agent makes of the frame that calls any of its methods."""

    def __init__(self):
        self.calls = []

    def note(self, *args, **kwargs):
        self.calls.append(instructions.current_call(sys._getframe(1)))
        return self

    item = to = sum = copy_ = synchronize = __matmul__ = note

    def __gt__(self, other):
        return self

    def __bool__(self):
        return bool(self.calls.append(instructions.current_call(sys._getframe(1))))

    def __float__(self):
        return self.calls.append(instructions.current_call(sys._getframe(1))) or 0.0


@pytest.mark.parametrize("inside_a_function", [False, True])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y = [1, x.item()]", ["item"]),
        ("(x @ x).sum().item()", [None, "sum", "item"]),
        ("x.to('cpu', non_blocking=len([1, 2]) > 3)", ["to"]),
        ("x.copy_(x.sum(x.calls[:1]))", ["sum", "copy_"]),
        ("x.sum(x.item)", ["sum"]),
        ("x.sum(1 if x.calls else x.item)", [None]),
        ("synchronize()", ["synchronize"]),
        ("y = float(x)", ["float"]),
        ("if x > 0: y = 1", ["bool"]),
        ("y = not x", ["bool"]),
        ("".join(f"x.n{n} = " for n in range(300)) + "0; x.item()", ["item"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_current_instruction_names_the_call(line, expected, inside_a_function):
    x = Tensor()
    source = f"def f():\n    {line}\nf()" if inside_a_function else line
    exec(source, {"x": x, "synchronize": x.note})
    assert x.calls == expected


class Waits:
    """Keeps the main thread in native calls of one line, while another thread samples it.

    Each call writes more than a pipe holds. So the thread is inside a call whenever the pipe has
    data, and stays there until `release`, however the threads are scheduled.
    """

    SIZE = 2**21

    def __init__(self):
        self._reader, self._writer = os.pipe()
        self._watch = StandWatch(threading.get_ident())

    def run(self, observe, name="item"):
        """Call `observe` in another thread, and return its result. The calls are named `name`."""
        found = []

        def observer():
            try:
                self._await_call()
                found.append(observe())
            finally:
                os.close(self._reader)  # This cuts the call short.

        thread = threading.Thread(target=observer)
        thread.start()
        scope = {name: ctypes.CDLL(None).write, "pipe": self._writer, "data": bytes(self.SIZE)}
        exec(f"while True:\n if {name}(pipe, data, len(data)) < len(data): break", scope)
        thread.join()
        os.close(self._writer)
        return found[0]

    def _await_call(self):
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        poller.poll()

    def release(self):
        """Let the call return, and wait until the next has begun."""
        left = self.SIZE
        while left:
            left -= len(os.read(self._reader, left))
        self._await_call()

    def sample(self, progress=0):
        return self._watch.sample(places.current_frames(), progress)

    def stand(self):
        """Return the stand in the present call, which takes up to three samples to find."""
        return [self.sample() for _ in range(3)][-1]


@pytest.mark.parametrize(("name", "on_gpu"), [("item", True), ("matmul", False)])
def test_a_loop_of_long_calls_on_one_line_is_not_one_call(monkeypatch, name, on_gpu):
    monkeypatch.setattr(stands, "_MAX_THREADS", 10**6)  # Other tests leave threads behind.
    waits = Waits()

    def observe():
        first, later = waits.stand(), waits.stand()
        waits.release()
        return first, later, waits.stand()

    first, later, second = waits.run(observe, name)
    assert first["since"] == later["since"] < second["since"]
    assert (first["on_gpu"], first["in_backward"]) == (on_gpu, False)
    assert threading.get_native_id() in first["python_threads"]


def test_the_interpreter_is_left_alone_while_the_rank_progresses(monkeypatch):
    waits, asked = Waits(), []
    monkeypatch.setattr(ReturnProbe, "ask", lambda self: asked.append(self))
    assert waits.run(lambda: [waits.sample(step) for step in range(10)]) == [None] * 10
    assert not asked


def test_asking_again_and_again_leaves_room_for_the_jobs_own_pending_calls():
    waits, probe = Waits(), ReturnProbe(ctypes)
    library = ctypes.PyDLL(None)

    def observe():
        for _ in range(1000):
            probe.ask()
        return probe.has_returned(), library.Py_AddPendingCall(library.sched_yield, None)

    assert waits.run(observe) == (False, 0)
    assert probe.has_returned()


def _engine_run_backward():
    return sys._getframe()


def hook():
    return sys._getframe()


@pytest.mark.parametrize(("others", "on_gpu"), [({}, True), ({1: hook()}, False)])
def test_in_a_backward_pass_autograds_thread_decides(monkeypatch, others, on_gpu):
    monkeypatch.setattr(ReturnProbe, "ask", lambda self: None)
    monkeypatch.setattr(ReturnProbe, "has_returned", lambda self: False)
    watch = StandWatch(threading.get_ident())
    frames = {threading.get_ident(): _engine_run_backward(), **others}
    stand = [watch.sample(frames, 0) for _ in range(3)][-1]
    assert (stand["in_backward"], stand["on_gpu"]) == (True, on_gpu)
