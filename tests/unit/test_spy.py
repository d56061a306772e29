"""How the C frames that py-spy prints are read."""

import msgspec

from hangwatch.probes import pyspy


def test_a_header_named_string_is_no_script():
    frame = {"name": "a.b", "filename": "/c++/string", "line": 7, "module": "/lib/libc10.so"}
    assert msgspec.convert(frame, pyspy.PySpyFrame).row == ("<libc10.so>", None, "a.b")
