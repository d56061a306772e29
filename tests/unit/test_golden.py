"""The verdicts, texts and pages for the saved inputs in tests/golden stay as they are."""

import base64
import hashlib
import json

import golden_cases
import golden_files
import pytest
from golden_files import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_outputs(case):
    old, new = golden_files.expected(case), golden_files.actual(case)
    assert sorted(new) == sorted(old)
    for name in sorted(old, key=lambda name: name.endswith(".html")):  # Texts are easier to read.
        found, wanted = golden_files.comparable(name, new[name], old[name])
        assert found == wanted, f"{name} differs; if that is intended, run scripts/golden"


def test_the_style_sheet_and_its_digest():
    pinned = golden_files.STYLE_SHEET.read_bytes()
    assert golden_files.style_sheet() == pinned.decode()
    digest = base64.b64encode(hashlib.sha256(pinned).digest()).decode()
    assert f"style-src 'sha256-{digest}'" in golden_cases.empty_page()


def test_every_kind_has_a_case():
    incidents = (json.loads(golden_files.expected(c).get("incident.json", "null")) for c in CASES)
    assert {incident["kind"] for incident in incidents if incident} == set(golden_cases.KINDS)


def test_every_source_has_a_case():
    assert {case.parent.name for case in CASES} == set(golden_cases.READERS)


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ({"kind": "deadlock", "suspects": [{"rank": 1, "gpu": 0}], "reason": {}}, True),
        ({"kind": "deadlock", "suspects": [{}]}, False),
        ({"kind": "deadlock", "suspects": [{"rank": True}]}, False),
        ({"kind": "deadlock", "suspects": [{"rank": 1}, {"rank": 2}]}, False),
        ({"suspects": [{"rank": 1}]}, False),
        (None, False),
    ],
)
def test_json_may_gain_fields_and_change_in_no_other_way(new, allowed):
    old = {"kind": "deadlock", "suspects": [{"rank": 1}]}
    found, wanted = golden_files.comparable("incident.json", json.dumps(new), json.dumps(old))
    assert (found == wanted) == allowed
