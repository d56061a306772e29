"""A FUSE file system that mirrors a flat folder, and stops answering once `stall.bin` is read.

It speaks the kernel's protocol itself, so it needs only /dev/fuse and the right to mount. Usage:
python stalling_fuse.py FOLDER MOUNT_POINT LOG. It returns once mounted, and a child serves. Each
request that it leaves unanswered is a line in LOG, with the pid of the process that made it.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, INIT, OPENDIR, INTERRUPT, BATCH_FORGET = (
    1, 2, 3, 14, 15, 18, 26, 27, 36, 42
)  # fmt: skip
REQUEST = struct.Struct("=IIQQIII4x")  # length, opcode, number, node, uid, gid and thread


def attributes(node, path):
    found = path.stat()
    return struct.pack("=QQ32x12xII20x", node, found.st_size, found.st_mode, 1)


def answer(opcode, node, body, paths):
    """Return the reply to a request. The kernel is told to cache no name and no attribute."""
    if opcode == INIT:
        return struct.pack("=IIII4xI40x", 7, 31, 0, 0, 4096)
    if opcode == LOOKUP:
        path = paths[node] / body.rstrip(b"\0").decode()
        paths += [] if path in paths else [path]
        return struct.pack("=Q32x", paths.index(path)) + attributes(paths.index(path), path)
    if opcode == GETATTR:
        return bytes(16) + attributes(node, paths[node])
    if opcode == READ:
        offset, size = struct.unpack_from("=8xQI", body)
        return paths[node].read_bytes()[offset : offset + size]
    if opcode in (OPEN, RELEASE):
        return bytes(16) if opcode == OPEN else b""
    raise OSError(errno.EACCES if opcode == OPENDIR else errno.ENOSYS, "not supported")


def serve(device, folder, log):
    paths, stalled = [None, folder], False
    while True:
        request = os.read(device, 2**17)
        _, opcode, number, node, _, _, thread = REQUEST.unpack_from(request)
        if opcode in (FORGET, BATCH_FORGET, INTERRUPT):
            continue
        stalled = stalled or (opcode == READ and paths[node].name == "stall.bin")
        if stalled:
            status = Path(f"/proc/{thread}/status")
            pid = status.read_text().split("Tgid:")[1].split()[0] if status.exists() else 0
            print(pid, file=log, flush=True)
            continue
        try:
            error, reply = 0, answer(opcode, node, request[REQUEST.size :], paths)
        except OSError as failure:
            error, reply = -failure.errno, b""
        os.write(device, struct.pack("=IiQ", 16 + len(reply), error, number) + reply)


if __name__ == "__main__":
    folder, point, log = sys.argv[1:]
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"mirror", os.fsencode(point), b"fuse.mirror", 0, options) == 0
    if os.fork() == 0:
        with open(log, "w") as file:
            serve(device, Path(folder), file)
