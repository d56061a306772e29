"""Makes the equal parts of heartbeats one object, since copies would be most of a job's memory."""

from collections.abc import Iterable

from hangwatch.model import Channel, RankHeartbeat

_MAX_CHANNELS = 2**17
_OFTEN_EQUAL = ("host", "key", "phase", "place", "frameworks")


class SharedParts:
    """Shares channels across the job, and whatever else a rank has in common with its neighbour."""

    def __init__(self) -> None:
        self._channels: dict[Channel, Channel] = {}

    def share(self, beats: Iterable[RankHeartbeat]) -> None:
        """Change one node's heartbeats in place. Each stays equal to what it was."""
        if len(self._channels) > _MAX_CHANNELS:
            self._channels.clear()
        before = None
        for beat in beats:
            counts, known = beat.counts, before.counts if before else ()
            for index, count in enumerate(counts):
                if index < len(known) and count == known[index]:
                    counts[index] = known[index]
                else:
                    count.channel = self._channels.setdefault(count.channel, count.channel)
            for name in _OFTEN_EQUAL:
                if before and (value := getattr(before, name)) == getattr(beat, name):
                    setattr(beat, name, value)
            before = beat
