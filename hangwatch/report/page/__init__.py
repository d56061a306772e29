"""Renders an incident, or a job without one, as one HTML file that needs no script or network.

Each module here prepares the data for one section, and a file in `templates/` lays it out.
"""

from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Incident, Snapshot
from hangwatch.model.record import Record
from hangwatch.report.page import calls, markup, node_map, performance, stack_tree, verdict, waits
from hangwatch.report.page.roles import RankRoles


def render(incident: Incident | None, snapshot: Snapshot | None, record: Record | None) -> bytes:
    """Return the page. Any argument may be None, and the page then says what is unknown.

    Every section has a size limit, however large the job is, and says what it leaves out.
    """
    roles = RankRoles(incident, snapshot)
    beats = snapshot.beats if snapshot else {}
    # After a crash, the ranks that waited are dead too, but their waits are still drawn.
    graph = Graph(beats, roles.waiting | {rank for rank, beat in beats.items() if not beat.dead})
    return markup.fill(
        incident=incident,
        snapshot=snapshot,
        record=record,
        banner=verdict.banner(incident, snapshot, record),
        places=verdict.places(incident),
        node_map=node_map.draw(incident, snapshot, record, roles),
        waits=waits.draw(incident, snapshot, graph, roles),
        tables=calls.align(incident, snapshot, graph, roles),
        stacks=stack_tree.merge(incident, snapshot, graph, roles),
        plot=performance.plot(incident, snapshot, record),
        profile=performance.profile(snapshot, roles),
        gpus=performance.gpus(snapshot, roles),
    )
