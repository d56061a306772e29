"""The core's view of each incident: which ranks it holds up, and how it has developed."""

from collections.abc import Callable, Collection, Mapping

from hangwatch.coordinator.core.effects import AddNote, Effect, SaveIncident
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.notices import HandedOver, HangResolved, IncidentNote, TrendResolved


def fault_key(verdict: Verdict) -> tuple[str, list[int]]:
    """Return what two verdicts have in common if they describe the same fault."""
    return verdict.kind, sorted({suspect.rank or 0 for suspect in verdict.suspects})


class OpenIncident:
    """One fault, from its first verdict to its end. Later verdicts update the same files."""

    def __init__(
        self,
        id: int,
        emit: Callable[[Effect], None],
        verdict: Verdict,
        snapshot: Snapshot,
        taken_at: float,
    ) -> None:
        self.id = id
        self.revision = 0
        self.acted = False  # The `--on-hang` action has been taken, or noted as due.
        self.world_ended = False
        self._emit = emit
        self._stalled_for_s = 0.0
        self._adopt(verdict, snapshot, taken_at)
        self.began_at = taken_at - self._stalled_for_s
        self._save(snapshot, announce=True)

    @property
    def is_open(self) -> bool:
        """Whether it is a hang that still lasts."""
        return self.verdict.is_hang and not (self.resolved or self.world_ended)

    def update(self, verdict: Verdict, snapshot: Snapshot, taken_at: float) -> None:
        """Replace the verdict by a newer one, which is announced only if it says something new."""
        before, stalled_for_s = self.verdict, self._stalled_for_s
        self._adopt(verdict, snapshot, taken_at)
        same_fault = fault_key(before) == fault_key(verdict)
        if same_fault and before.proven and before.is_hang and round(stalled_for_s, 1):
            self._stalled_for_s = round(stalled_for_s, 1)  # It says how soon the proof was found.
        news = before.advisory != verdict.advisory or before.bad_nodes != verdict.bad_nodes
        self._save(snapshot, announce=news or not same_fault)

    def _adopt(self, verdict: Verdict, snapshot: Snapshot, taken_at: float) -> None:
        beats, stall = snapshot.beats, snapshot.stall
        named = {*verdict.waiting, *(suspect.rank for suspect in verdict.suspects)}
        named.update(stall.ranks if stall else ())
        self.verdict = verdict
        self.world, self.trend = snapshot.world, snapshot.trend
        self.resolved = False
        self._live = {rank for rank, beat in beats.items() if not beat.dead}
        self.ranks = (self._live & named) or self._live  # the live ranks that it holds up
        self._looping = stall is not None and stall.looping
        self._found_at = taken_at
        self._stalled_for_s = stall.stalled_for_s if stall else self.quiet_s(beats)

    def _save(self, snapshot: Snapshot, announce: bool) -> None:
        self.revision += 1
        self._emit(
            SaveIncident(
                self.id, self.revision, self.verdict, snapshot, self._stalled_for_s, announce
            )
        )

    def note(self, note: IncidentNote) -> None:
        """Add a line to the incident. Some notes also mark it as resolved."""
        self.revision += 1
        self.resolved = isinstance(note, (HangResolved, TrendResolved, HandedOver))
        self._emit(AddNote(self.id, self.revision, note, self.resolved))

    def resolve(self, now: float) -> None:
        self.note(HangResolved(now - self.began_at))

    def quiet_s(self, beats: Mapping[int, RankHeartbeat]) -> float:
        """Return the time since any rank that it holds up last made progress or a call."""
        return min((beats[rank].quiet_s for rank in self.ranks if rank in beats), default=0.0)

    def is_collapsing(self, beats: Mapping[int, RankHeartbeat]) -> bool:
        """Return whether a rank has failed since the verdict.

        The job is then falling apart, and a newer snapshot would show less than the saved one.
        """
        bystanders = self._live - {suspect.rank for suspect in self.verdict.suspects}
        died = any(beats[rank].dead and beats[rank].failed for rank in self._live & beats.keys())
        return died or any(beats[rank].failed for rank in bystanders & beats.keys())

    def has_moved(self, beats: Mapping[int, RankHeartbeat], now: float) -> bool:
        """Return whether every rank that it held up has since made progress, or finished."""
        since_s = now - self._found_at

        def moved(beat: RankHeartbeat) -> bool:
            age_s = beat.progress_age_s if self._looping else beat.quiet_s
            return not beat.failed and (beat.dead or age_s < since_s)

        return all(moved(beats[rank]) for rank in self.ranks & beats.keys())


class Incidents:
    """All incidents of a job, in the order in which they were found."""

    def __init__(self, emit: Callable[[Effect], None]) -> None:
        self.all: list[OpenIncident] = []
        self._emit = emit

    def report(
        self, earlier: OpenIncident | None, verdict: Verdict, snapshot: Snapshot, taken_at: float
    ) -> OpenIncident:
        """Save the verdict in the `earlier` incident of the same fault, or else in a new one."""
        if earlier is not None:
            earlier.update(verdict, snapshot, taken_at)
            return earlier
        self.all.append(OpenIncident(len(self.all), self._emit, verdict, snapshot, taken_at))
        return self.all[-1]

    def note_end(self, worlds: Collection[int]) -> None:
        """Note that the worlds with these numbers have ended, which closes their incidents."""
        for incident in self.all:
            incident.world_ended |= incident.world in worlds
