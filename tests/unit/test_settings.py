"""How settings are parsed, and which source wins."""

import os

import pytest
from jobs import ROOT

from hangwatch.agent import discovery, layout
from hangwatch.launch import injection
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90", 90),
        ("90s", 90),
        ("10m", 600),
        ("1h30m", 5400),
        (" 1.5 H ", 5400),
        ("OFF", "off"),
        (45, 45),
    ],
)
def test_durations(text, expected):
    assert settings.parse_duration(text) == expected


@pytest.mark.parametrize(
    "text", ["", "0", "-5", "10ms", "nan", "1e9", "30m1h", "s", True, "9" * 99]
)
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="off"):
        settings.parse_duration(text)


def test_flags_win_over_variables_which_win_over_the_file(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        'out = "f"\non_hang = "kill"\n[timeout]\ndefault = 1\ndata = "2s"\neval = "3s"\n'
    )
    environ = {
        "HANGWATCH_CONFIG": str(file),
        "HANGWATCH_OUT": "v",
        "HANGWATCH_TIMEOUT": "data=20,eval=30",
    }
    loaded = settings.load({"out": None, "timeout": ("eval=300", "7")}, environ)
    assert (loaded.out, loaded.on_hang) == ("v", "kill")
    assert [loaded.timeout_for(phase) for phase in ("train", "data", "eval")] == [7, 20, 300]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    file = tmp_path / "a.toml"
    file.write_bytes('\r\nOn-Hang = "Kill"\r\n\r\n[Timeout]\r\nData = "10M"\r\n'.encode(encoding))
    assert settings.load({"config": file}, {}) == Settings(None, {"data": 600}, "kill")


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.toml")), ids=lambda file: file.name)
def test_the_shipped_settings_load(file):
    assert settings.load({"config": file}, {}).timeout


def test_gpu_timing_is_off_unless_a_flag_a_variable_or_the_file_turns_it_on(tmp_path):
    (tmp_path / "a.toml").write_text('gpu-timing = "on"')
    file, variable = {"config": str(tmp_path / "a.toml")}, {"HANGWATCH_GPU_TIMING": "on"}
    sources = (({}, {}), (file, {}), ({}, variable), ({"gpu_timing": "off"}, variable))
    assert [settings.load(*each).gpu_timing for each in sources] == [False, True, True, False]
    with pytest.raises(HangwatchError, match="--gpu-timing: 'auto' is neither on nor off"):
        settings.load({"gpu_timing": "auto"}, {})


@pytest.mark.parametrize(("value", "expected"), [("on", "1"), ("off", None)])
def test_gpu_timing_reaches_a_rank_on_another_node(tmp_path, monkeypatch, value, expected):
    monkeypatch.setattr(os, "environ", {})
    plan = JobPlan(settings.load({"gpu_timing": value}, {}), "out", "head", 1, wrapped=True)
    _, environment = injection.prepare(["python"], RunDir(tmp_path), plan)
    monkeypatch.setattr(os, "environ", {name: environment[name] for name in layout.EXPORTED})
    monkeypatch.setattr(discovery, "host_name", lambda: "another")
    discovery.find_run_dir(needed=False)
    discovery.turn_on_start_events()
    assert os.environ.get("TORCH_NCCL_ENABLE_TIMING") == expected
