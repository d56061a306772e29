"""One new row in the table of frameworks reaches all the code that depends on frameworks."""

import ast
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hangwatch.agent import frameworks

ROW = {
    "library": True,
    "reported_modules": ("acme.trainer",),
    "hooks": {"acme": ("acme_hooks", "watch")},
    "program_hooks": {"acmerun": ("acme_hooks", "announce")},
    "steps": "hooks",
    "launchers": ("acmerun",),
    "rank_variables": (("ACME_RANK", "ACME_SIZE", ("ACME_JOB",)),),
    "local_rank_variables": ("ACME_LOCAL_RANK",),
    "recovers": True,
    "frames": (("/acme/io.py", ("save",), "checkpoint"),),
    "collective_paths": ("/acme/comm.py",),
    "blocking_paths": ("/acme/futures.py",),
    "plumbing_paths": ("/acme/dispatch.py",),
    "attach_marker": (9, "acme", "/acme/"),
    "attach_communication_paths": ("/acme/net/",),
    "attach_call_paths": ("/acme/net/calls.py",),
}


def _package_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "hangwatch"]


@pytest.fixture
def acme():
    """Add the row to a fresh copy of the package, which the test's own imports then load.

    The table is read at import time, so a row cannot be added to the copy that is loaded.
    """
    saved = {name: sys.modules.pop(name) for name in _package_modules()}
    try:
        from hangwatch.agent import frameworks

        frameworks.FRAMEWORKS += (frameworks.Framework("acme", **ROW),)
        yield
    finally:
        for name in _package_modules():
            del sys.modules[name]
        sys.modules.update(saved)


def test_launchers_and_rank_variables(acme, monkeypatch):
    from hangwatch.agent import identity

    monkeypatch.setattr(sys, "argv", ["/venv/bin/acmerun"])
    assert identity.role() == identity.LAUNCHER
    variables = {"ACME_RANK": "2", "ACME_SIZE": "4", "ACME_JOB": "j", "PMI_RANK": "0"}
    monkeypatch.setattr("os.environ", variables | {"PMI_SIZE": "1"})
    found = identity.rank_from_environment()
    assert (found.key, found.rank, found.size) == ("j", 2, 4)


def test_phases(acme):
    from hangwatch.agent import phases

    assert phases.read([("/src/acme/io.py", 1, "save")]) == ("checkpoint", {phases.TRANSFERRING})
    assert phases.read([("/src/acme/comm.py", 1, "reduce")]) == (None, {phases.COMMUNICATING})


def test_what_a_rank_reports_and_whose_code_it_runs(acme, monkeypatch, tmp_path):
    from hangwatch.agent.progress import ProgressTracker
    from hangwatch.agent.rank import RankAgent

    for name in ("acme", "acme.trainer"):
        module = SimpleNamespace(__file__="/src/acme/__init__.py", __version__="1.2")
        monkeypatch.setitem(sys.modules, name, module)
    rank = RankAgent(str(tmp_path), ProgressTracker(), SimpleNamespace(main_thread=1), None)
    record = rank._identity_record()
    assert {"acme", "acme.trainer"} <= set(record["frameworks"])
    assert (record["versions"]["acme"], record["recovers"]) == ("1.2", True)
    roles = [rank._role(f"/src/acme/{name}.py") for name in ("comm", "dispatch", "trainer")]
    assert roles == ["passed over", "passed over", "library"]


def test_bars_do_not_count_the_steps_of_a_hooked_framework(acme, monkeypatch):
    from hangwatch.agent import process
    from hangwatch.agent.hooks import tqdm

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    process.rank = SimpleNamespace(code=SimpleNamespace(is_user=bool))
    assert tqdm._series(object())
    monkeypatch.setitem(sys.modules, "acme", SimpleNamespace())
    assert not tqdm._series(object())


def test_hooks_run_at_the_launchers_start_and_after_the_import(tmp_path):
    (tmp_path / "acme.py").write_text("print('imported')")
    (tmp_path / "acme_hooks.py").write_text(
        "def announce(): print('announced')\ndef watch(module): print('hooked', module.__name__)"
    )
    # Hooks cannot be removed again, so they get a process of their own.
    (tmp_path / "acmerun").write_text(
        "from hangwatch.agent import frameworks\n"
        f"frameworks.FRAMEWORKS += (frameworks.Framework('acme', **{ROW!r}),)\n"
        "from hangwatch.agent import hooks\n"
        f"hooks.__path__.append({str(tmp_path)!r})\n"
        "hooks.install()\n"
        "import acme\n"
    )
    output = subprocess.check_output([sys.executable, "acmerun"], cwd=tmp_path, text=True)
    assert output.splitlines() == ["announced", "imported", "hooked acme"]


def test_the_diagnosis(acme):
    from hangwatch.diagnosis import reading

    assert {"/acme/comm.py", "/acme/futures.py"} <= set(reading._C10D)
    assert "/acme/dispatch.py" in reading._PLUMBING


def test_the_guess_at_a_ranks_gpu(acme):
    from hangwatch.model import Gpu
    from hangwatch.probes.gpus import find

    assert find([Gpu("GPU-aa", 0), Gpu("GPU-bb", 1)], None, {"ACME_LOCAL_RANK": "1"}).index == 1


def test_attach(acme):
    from hangwatch.diagnosis import activity
    from hangwatch.sources.attach import code, snapshots

    assert code._FRAMEWORK.match("/src/acme/io.py")[0] == "/src/acme/"
    assert list(snapshots._FRAMEWORKS)[:2] == ["acme", "llamafactory"]
    assert "/acme/net/" in activity._COMMUNICATION
    assert "/acme/net/calls.py" in activity._C10D


def test_every_hook_in_the_table_exists():
    """The table names hooks in strings, which no linter checks."""
    folder = Path(frameworks.__file__).with_name("hooks")
    for row in frameworks.FRAMEWORKS:
        for module, function in (*row.hooks.values(), *row.program_hooks.values()):
            body = ast.parse((folder / f"{module}.py").read_text()).body
            assert function in [node.name for node in body if isinstance(node, ast.FunctionDef)]
