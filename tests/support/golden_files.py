"""Reads, compares and rewrites the expected files in tests/golden. `scripts/golden` runs it."""

import json
import re
from pathlib import Path

import golden_cases

ROOT = Path(__file__).parents[1] / "golden"
RELEASED = ROOT.with_name("released")
STYLE_SHEET = ROOT / "page.css"
CASES = sorted(folder.parent for folder in ROOT.glob("*/*/input"))


def expected(case):
    return {path.name: path.read_bytes().decode() for path in case.iterdir() if path.is_file()}


def actual(case):
    return golden_cases.outputs(case.parent.name, case / "input")


def style_sheet():
    return re.search(r"(?s)<style>(.*?)</style>", golden_cases.empty_page())[1]


def without_additions(new, old):
    """Return the JSON value `new`, less the fields at any depth that `old` does not have.

    The result equals `old` exactly if `new` has only gained fields.
    """
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new


def comparable(name, new, old):
    """Return two versions of a file as texts that are equal unless a promise is broken."""
    if not name.endswith(".json"):
        return new, old
    kept = without_additions(json.loads(new), json.loads(old))
    return json.dumps(kept, indent=2), json.dumps(json.loads(old), indent=2)


def regenerate():
    STYLE_SHEET.write_bytes(style_sheet().encode())
    changed = 0
    for case in CASES:
        old, new = expected(case), actual(case)
        changed += old != new
        for name in old.keys() - new.keys():
            (case / name).unlink()
        for name, text in new.items():
            (case / name).write_bytes(text.encode())
    print(f"{changed} of {len(CASES)} cases changed; review them with `git diff tests/golden`")


if __name__ == "__main__":
    regenerate()
