"""torch's Flight Recorder for NCCL, with the layout that `_dump_nccl_trace` pickles."""

import collections
import itertools
import os
import pickle
import sys
import threading
import time

import torch

from . import gpu

_TYPE_NAMES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}
_HERE = os.path.dirname(__file__)
_size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", 2000))
_entries = collections.deque(maxlen=int(_size))
_ids = itertools.count()
_rows = {}
_configs = {}


def describe_group(group):
    ranks = group.options.global_ranks_in_group or range(group.size())
    name, desc = group.names
    _configs[name] = {"name": name, "desc": desc, "ranks": str(list(ranks))}


def record(group, title, inputs, outputs, work, is_p2p):
    """Add an entry, and the group's row of status. A part of a batch has no work."""
    if not _entries.maxlen:
        return
    _rows.setdefault(str(group.uid), group.watchdog)
    entry = {
        "frames": _frames(),
        "record_id": next(_ids),
        "pg_id": group.uid,
        "process_group": group.names,
        "thread_name": "python",
        "thread_id": str(threading.get_ident()),
        "collective_seq_id": group.collectives,
        "p2p_seq_id": group.messages,
        "op_id": group.operations,
        "profiling_name": f"nccl:{title}",
        "time_created_ns": time.time_ns(),
        "timeout_ms": int(group.options._timeout.total_seconds() * 1000),
        "is_p2p": is_p2p,
    }
    for side, tensors in (("input", inputs), ("output", outputs)):
        entry[f"{side}_sizes"] = [list(tensor.shape) for tensor in tensors]
        entry[f"{side}_dtypes"] = [_TYPE_NAMES.get(t.dtype, str(t.dtype)) for t in tensors]
    _entries.append((entry, work))


def dump(includeCollectives=True, includeStackTraces=True, onlyActive=False):
    status = {
        row: {
            f"last_{end}_collective": getattr(watchdog, end)
            for end in ("enqueued", "started", "completed")
        }
        for row, watchdog in list(_rows.items())
    }
    result = {"version": "2.10", "pg_config": _configs, "comm_lib_version": "2.28.9"}
    result["pg_status"] = status
    if includeCollectives:
        entries = [{**entry, **_progress(work)} for entry, work in list(_entries)]
        for entry in entries if not includeStackTraces else ():
            del entry["frames"]
        result["entries"] = [e for e in entries if not (onlyActive and e["state"] == "completed")]
    return pickle.dumps(result, protocol=2)


def _progress(work):
    started, ended, retired = (work.started_ns, work.ended_ns, work.retired) if work else (0, 0, 0)
    if work and not retired and gpu.capture is not None:
        gpu.capture.invalid = True  # Querying an event breaks a capture.
    # The real times say when somebody looked, so they are of no use for timing either.
    now = time.time_ns()
    return {
        "state": "completed" if ended else "started" if started else "scheduled",
        "time_discovered_started_ns": now if started else None,
        "time_discovered_completed_ns": now if ended else None,
        "retired": bool(retired),
        **({"duration_ms": (ended - started) / 1e6} if started and retired else {}),
    }


def _frames():
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if not code.co_filename.startswith(_HERE):
            line = frame.f_lineno
            frames.append({"name": code.co_name, "filename": code.co_filename, "line": line})
    return frames
