"""Which exceptions the agent reports as being handled, and how the relay reads their handlers."""

import sys

import pytest

from hangwatch.agent import handling
from hangwatch.agent.introspection import describe_handled
from hangwatch.probes.handlers import how_caught


def test_an_exception_is_not_reported_once_a_step_was_made_inside_its_handler():
    try:
        raise FileNotFoundError("no checkpoint")
    except OSError as outer:
        assert describe_handled(outer)["handler"][-1][1] == sys._getframe().f_lineno
        handling.stepped()
        assert describe_handled(outer) is None
        assert describe_handled(ValueError("later"))["text"] == "ValueError: later"
    handling.stepped()


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (SystemExit(1), True),
        (SystemExit("no data"), True),
        (SystemExit(0), False),
        (SystemExit(143), False),
        (KeyboardInterrupt(), False),
        (GeneratorExit(), False),
    ],
)
def test_only_an_exit_that_fails_unasked_is_a_failure(error, failure):
    assert handling.is_fresh_failure(error) == failure


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("except KeyError:\n    build()", "as foreseen"),
        ("except (KeyError, torch.OutOfMemoryError):\n    skip()", "by user"),
        ("except:\n    skip()", "by user"),
        ("except Exception:\n    close()\n    raise", None),
        ("except Exception:\n    close()\n    sys.exit(1)", None),
        ("finally:\n    close()", None),
        ("that is no Python", None),
    ],
)
def test_a_handler_swallows_an_exception_unless_it_gives_up(tmp_path, block, expected):
    script = tmp_path / "train.py"
    script.write_text(f"try:\n    load()\n{block}\n")
    assert how_caught(str(script), 4) == expected
