"""The calls of a rank that has no hook, from the Flight Recorder dumps that its agent has made."""

from pathlib import Path

from hangwatch.model import Call, RankHeartbeat
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import discard
from hangwatch.sources.dumps import entries, reader


def calls(run_dir: Path, beat: RankHeartbeat) -> list[Call]:
    # The name of a group stands third in the key of its channel.
    groups = (c.channel for c in beat.counts if c.channel.kind == "group")
    keys = {group.key.split("/")[2]: group.key for group in groups if group.epoch == beat.epoch}
    found: dict[tuple[str, int], Call] = {}
    for path in sorted(run_dir.glob(f"{beat.pid}.*.trace")):
        try:
            dump = reader.load(path)
        except HangwatchError:
            continue
        finally:
            discard(path)
        for entry in entries.collectives(dump, {}):
            if entry.group in keys:
                # Flight Recorder knows no steps. An earlier world's call gives way to a later one.
                call = entry.call(keys[entry.group], (), beat.step)
                found.pop((call.channel, call.seq), None)
                found[call.channel, call.seq] = call
    issued = {count.channel.key: count.issued for count in beat.counts}
    return [call for call in found.values() if call.seq <= issued[call.channel]]
