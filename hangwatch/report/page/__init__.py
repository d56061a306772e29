"""An incident, or a job without one, as a page: one file with no script, which works offline."""

from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Incident, Snapshot
from hangwatch.model.record import Record
from hangwatch.report.page import calls, markup, nodes, plots, readings, tree, verdict, waits
from hangwatch.report.page.roles import Roles


def render(incident: Incident | None, snapshot: Snapshot | None, record: Record | None) -> bytes:
    """Any of the three may be lacking. Every section is bounded, and says what it leaves out."""
    roles = Roles(incident, snapshot)
    beats = snapshot.beats if snapshot else {}
    # After a crash, those that waited are dead.
    graph = Graph(beats, roles.waiting | {rank for rank, beat in beats.items() if not beat.dead})
    return markup.fill(
        incident=incident,
        snapshot=snapshot,
        record=record,
        banner=verdict.banner(incident, snapshot, record),
        places=verdict.places(incident),
        map=nodes.draw(incident, snapshot, record, roles),
        waits=waits.draw(incident, snapshot, graph, roles),
        tables=calls.align(incident, snapshot, graph, roles),
        stacks=tree.merge(incident, snapshot, graph, roles),
        course=plots.draw(incident, snapshot, record),
        profile=readings.profile(snapshot, roles),
        gpus=readings.gpus(snapshot, roles),
    )
