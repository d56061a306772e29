"""An open incident: what it was when found, and how it develops."""

from collections.abc import Mapping

from msgspec.structs import asdict, replace

from hangwatch.coordinator.output import Filing, Output
from hangwatch.model import INCIDENT_FORMAT, Incident, RankHeartbeat, Snapshot, Verdict
from hangwatch.runtime import words
from hangwatch.runtime.clock import timestamp


def gist(verdict: Verdict) -> tuple[str, list[int]]:
    """What must be the same for two verdicts to tell of the same fault."""
    return verdict.kind, sorted({suspect.rank or 0 for suspect in verdict.suspects})


class Case:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.filing = Filing()
        self.incident: Incident | None = None
        self.ranks: set[int] = set()  # the live ranks that it holds up
        self.struck = False  # the action has been taken, or noted
        self._looping = False
        self._live: set[int] = set()
        self._found_at = 0.0
        self._began_at = 0.0

    @property
    def kind(self) -> str | None:
        return self.incident.kind if self.incident else None

    def record(self, verdict: Verdict, snapshot: Snapshot, taken_at: float) -> None:
        """Write the verdict down, and show it if it is news."""
        beats, stall, before = snapshot.beats, snapshot.stall, self.incident
        self._live = {rank for rank, beat in beats.items() if not beat.dead}
        named = {
            *verdict.waiting,
            *(s.rank for s in verdict.suspects),
            *(stall.ranks if stall else ()),
        }
        self.ranks = (self._live & named) or self._live
        self._looping = stall is not None and stall.looping
        stalled_for_s = stall.stalled_for_s if stall else self.quiet_s(beats)
        if before and before.proven and before.stalled_for_s and gist(before) == gist(verdict):
            stalled_for_s = before.stalled_for_s  # It says how soon the fault was found.
        self._found_at = taken_at
        self._began_at = self._began_at if before else taken_at - stalled_for_s
        hangs = not (verdict.crashed or verdict.advisory)
        timing = [] if not hangs else [_timing(snapshot, verdict, stalled_for_s)]
        self.incident = Incident(
            **{**asdict(verdict), "evidence": [*verdict.evidence, *timing]},
            format=INCIDENT_FORMAT,
            world=snapshot.world,
            time=before.time if before else timestamp(),
            stalled_for_s=round(stalled_for_s, 1) if hangs else None,
            notes=before.notes if before else [],
        )
        news = (
            before is None or gist(before) != gist(verdict) or before.advisory != verdict.advisory
        )
        self._output.file(self.filing, self.incident, snapshot, show=news)

    def note(self, line: str, resolved: bool = False) -> None:
        if self.incident is not None:
            notes = [*self.incident.notes, words.sentence(line)]
            self.incident = replace(self.incident, notes=notes, resolved=resolved)
            self._output.file(self.filing, self.incident, None, show=False)
            self._output.say(line)
            self._output.echo(line)

    def hand_over(self) -> None:
        """This node's own incident ends when the head node's coordinator takes over."""
        self.note("the incident is resolved here: the head node is watching again", True)

    def resolve(self, now: float) -> None:
        self.note(f"the hang is resolved, after {words.duration(now - self._began_at)}", True)

    def quiet_s(self, beats: Mapping[int, RankHeartbeat]) -> float:
        return min((beats[rank].quiet_s for rank in self.ranks if rank in beats), default=0.0)

    def collapsing(self, beats: Mapping[int, RankHeartbeat]) -> bool:
        """Whether a rank has failed since. A later snapshot would then show less, not more."""
        was_sound = (
            self._live - {s.rank for s in self.incident.suspects} if self.incident else set()
        )
        died = any(beats[rank].dead and beats[rank].failed for rank in self._live & beats.keys())
        return died or any(beats[rank].failed for rank in was_sound & beats.keys())

    def has_moved(self, beats: Mapping[int, RankHeartbeat], now: float) -> bool:
        """Whether every rank that it held up has since gone on, or finished."""
        since_s = now - self._found_at

        def moved(beat: RankHeartbeat) -> bool:
            age_s = beat.progress_age_s if self._looping else beat.quiet_s
            return not beat.failed and (beat.dead or age_s < since_s)

        return all(moved(beats[rank]) for rank in self.ranks & beats.keys())


def _timing(snapshot: Snapshot, verdict: Verdict, stalled_for_s: float) -> str:
    stall, age = snapshot.stall, words.duration(stalled_for_s)
    if stall is None or verdict.proven:
        return f"Found {age} after the last progress."
    limit = words.duration(stall.timeout_s) + ("" if stall.explicit else " (auto)")
    stretched = ", stretched by activity" if stalled_for_s > stall.timeout_s + 3 else ""
    return f"Not proven: no progress for {age}, and the timeout is {limit}{stretched}."
