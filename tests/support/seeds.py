"""How many generated cases a seeded test tries."""

import os


def seeds(count):
    """Return `count` seeds if TEST_EVERYTHING is set, as it is in CI, and else the first fifth.

    The shorter run keeps the unit tier quick enough to run after every edit.
    """
    return range(count if os.environ.get("TEST_EVERYTHING") else count // 5)
