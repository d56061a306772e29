"""Which thread is taken to run the main thread's backward pass."""

from types import SimpleNamespace

import pytest

from hangwatch.agent import backward

MAIN = 1


def stack(*files, top="hook"):
    frame = None
    for file in files:
        frame = SimpleNamespace(f_code=SimpleNamespace(co_filename=file, co_name=top), f_back=frame)
    return frame


IN_ENGINE = stack("/app/train.py", "/torch/autograd/graph.py", top="_engine_run_backward")


@pytest.fixture
def in_a_pass():
    """Begin a pass, after a sample that showed thread 4 running outside any."""
    backward.take_worker({MAIN: stack("/app/train.py"), 4: stack("/lib/poller.py")}, MAIN)
    backward.begins(IN_ENGINE)
    yield
    backward.forget()


def test_only_a_native_thread_that_runs_during_the_pass_is_joined(in_a_pass):
    hook, saver = stack("/fsdp/hooks.py"), stack("/lib/threading.py", "/dcp/saver.py")
    frames = {MAIN: IN_ENGINE, 2: hook, 3: saver, 4: stack("/lib/poller.py")}
    assert backward.take_worker(frames, MAIN) is hook and 2 not in frames
    assert backward.take_worker(frames, MAIN) is None
    assert backward.caller_for(hook) is IN_ENGINE and backward.caller_for(saver.f_back) is None


def test_a_nested_pass_belongs_to_the_outer_ones_caller(in_a_pass):
    nested = stack("/torch/utils/checkpoint.py")
    nested.f_back = IN_ENGINE
    backward.begins(nested)
    assert backward.caller_for(None) is IN_ENGINE
    backward.ends()
    assert backward.caller_for(None) is IN_ENGINE
    backward.ends()
    assert backward.caller_for(None) is None


def test_the_frame_of_an_interrupted_pass_is_dropped_by_the_next(in_a_pass):
    next_caller = stack("/app/train.py", "/torch/autograd/__init__.py")
    backward.begins(next_caller)
    assert backward.caller_for(None) is next_caller
    backward.ends()
    assert backward.caller_for(None) is None


def test_no_frame_is_kept_when_two_threads_end_their_passes_at_once(in_a_pass, monkeypatch):
    def be_thread(number):
        monkeypatch.setattr(backward, "get_ident", lambda: number)

    def switch_to_the_first_thread_and_back():
        be_thread(first)
        backward.ends()
        be_thread(2)
        return 2

    first = backward.get_ident()
    be_thread(2)
    backward.begins(stack("/torch/utils/checkpoint.py"))
    monkeypatch.setattr(backward, "get_ident", switch_to_the_first_thread_and_back)
    backward.ends()
    assert backward.caller_for(None) is None
