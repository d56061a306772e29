"""How each tool is started, and how its output is read."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

RANKS = 3
_LAUNCH = ["--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=0"]
_FAILURE = r"\b(Runtime|Value|Dist\w*)Error: |failed \(exitcode"


@dataclass
class Tool:
    title: str
    alarm: str  # The first line of output that matches this is the verdict's time.
    blamed: Callable[[str], set[int]]
    # Where the tool's own words begin, if what stands before them is only torchrun's.
    start: str = ""
    from_pypi: bool = False


def command(tool: str, programs: Path, timeout_s: float, checkpoint_s: float) -> list[str]:
    torchrun = [str(programs / "torchrun"), *_LAUNCH]
    if tool == "hangwatch":
        timeouts = [f"--timeout={timeout_s:g}", f"--timeout=checkpoint={checkpoint_s:g}"]
        return [
            "hangwatch",
            "run",
            "--out=out",
            "--history=off",
            "--quiet",
            *timeouts,
            "--",
            *torchrun,
        ]
    if tool == "detail":
        return ["env", "TORCH_DISTRIBUTED_DEBUG=DETAIL", "TORCH_CPP_LOG_LEVEL=INFO", *torchrun]
    if tool == "nvrx":
        sections = f"setup:{timeout_s},step:{timeout_s},checkpoint:{checkpoint_s}"
        return [
            str(programs / "ft_launcher"),
            *_LAUNCH,
            f"--ft-rank-section-timeouts={sections}",
            f"--ft-rank-out-of-section-timeout={timeout_s}",
            "--ft-workload-check-interval=0.5",
            "--ft-enable-nic-monitor=False",
        ]
    return torchrun


def _numbers(pattern: str, text: str) -> set[int]:
    return {int(n) for found in re.findall(pattern, text) for n in re.findall(r"\d+", found)}


def _by_hangwatch(text: str) -> set[int]:
    return _numbers(r"\n  rank (\d+) \(", text)


def _by_torchrun(text: str) -> set[int]:
    """The root cause in its summary. ft_launcher has none, and only logs the first failure."""
    cause = _numbers(r"(?s)Root Cause.*?\brank +: (\d+)", text)
    return cause or _numbers(r"failed \(exitcode: \S+ local_rank: (\d+)", text)


def _by_detail(text: str) -> set[int]:
    """It shows the calls of both sides and blames neither, so the minority is taken."""
    call = r"Rank (\d+) is running collective: .*?OpType=(\w+)"
    # A rank may misprint its peer's call, so what each says of itself wins.
    ops = dict(re.findall(call, text)) | dict(re.findall(f"on ranks. {call}", text))
    if ops:
        return {int(rank) for rank, op in ops.items() if 2 * [*ops.values()].count(op) <= len(ops)}
    absent = _numbers(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier", text)
    return absent or _by_torchrun(text)


def _by_recorder(text: str) -> set[int]:
    return _numbers(r"(?:missing ranks: |Culprit rank |dumps from ranks \()(\{[\d, ]+|\d+)", text)


def _by_nvrx(text: str) -> set[int]:
    return _numbers(r"(\d+)\W+FT timeout elapsed", text) or _by_torchrun(text)


def _by_scout(text: str) -> set[int]:
    reports = re.findall(r"SCOUT (\{.*\})", text)
    return set(json.loads(reports[0])["failed_ranks"]) if reports else set()


TOOLS = {
    "hangwatch": Tool("hangwatch", "hangwatch: ", _by_hangwatch, "hangwatch: "),
    "torchrun": Tool("torchrun", _FAILURE, _by_torchrun),
    "detail": Tool("`DEBUG=DETAIL`", _FAILURE, _by_detail),
    "recorder": Tool(
        "Flight Recorder", "sequence number|We cannot decide", _by_recorder, "$ torchfrtrace"
    ),
    "nvrx": Tool("NVRx", f"FT timeout elapsed|{_FAILURE}", _by_nvrx, from_pypi=True),
    "scout": Tool("lm-resiliency", r"SCOUT \{", _by_scout, "SCOUT {", from_pypi=True),
}
