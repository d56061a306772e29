"""Encodes values for the journal and the run folder.

The agent has its own JSON writer, because importing `json` would cost every process several
milliseconds.
"""

from __future__ import annotations

_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), *b'"\\')}


def _text(value: object) -> str:
    if isinstance(value, str):
        if not value.isprintable() or '"' in value or "\\" in value:
            # File names may hold lone surrogates, which a strict reader refuses.
            value = value.encode("utf-8", "backslashreplace").decode().translate(_ESCAPES)
        return '"' + value + '"'
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        # Clamp to 64 bits for the reader, since a progress bar can have any total.
        return str(max(min(int(value), 2**63 - 1), -(2**63)))
    if isinstance(value, float):
        return repr(float(value)) if value - value == 0 else "null"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_text(k)}:{_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_text, value)) + "]"
    return "null"


def encode(value: object) -> bytes:
    """Return plain values as JSON. NaN, infinity and unsupported types become null."""
    return _text(value).encode()


def runs(ranks: list[int]) -> list[tuple[int, int, int]]:
    """Compress ranks into (start, stop, step) ranges. Most groups need one, however large."""
    found: list[tuple[int, int, int]] = []
    for rank in sorted(set(ranks)):
        if found:
            start, stop, stride = found[-1]
            if stop - start == 1 or rank - (stop - 1) == stride:
                found[-1] = (start, rank + 1, rank - (stop - 1))
                continue
        found.append((rank, rank + 1, 1))
    return found
