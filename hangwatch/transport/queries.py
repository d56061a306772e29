"""Asks the coordinator on this node, through the socket in its private folder."""

import time

import zmq

from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import link, wire


def look(run_dir: RunDir, at: wire.Query, patience_s: float) -> wire.Reply | None:
    """None where no answer comes in time, or the job has ended."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    with socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, link.MAX_FRAME_BYTES)
        socket.connect(run_dir.endpoint)
        socket.send(wire.encode(at))
        deadline = time.monotonic() + patience_s
        while not socket.poll(200):
            if time.monotonic() > deadline or not run_dir.is_claimed():
                return None
        answer = wire.decode(b"".join(socket.recv_multipart()))
    return answer if isinstance(answer, wire.Reply) else None
