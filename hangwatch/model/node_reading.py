"""The base of all evidence that is about a node, and not about one rank."""

from msgspec import Struct


class NodeReading(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something abnormal that a probe has seen on a node. Each subclass has a tag of its own."""

    host: str
    # How long ago it last changed, and how long ago it first did if it has changed repeatedly.
    # None is for a state that holds now, and cannot be dated.
    age_s: float | None = None
    first_age_s: float | None = None
