"""Jobs that serve requests, and never make a step."""

from jobs import WORLD, forked, summary


def test_a_server_hangs_in_eval(job):
    job.write(
        WORLD,
        """\
        for request in range(99):
            dist.broadcast(torch.ones(1), src=0)  # here
            if rank != 2 or request != 30:
                dist.all_reduce(torch.ones(4))
        """,
    ).start(forked(3))
    assert summary(job.verdict()) == ("collective_mismatch", "eval", [(2, job.line())])


def test_a_server_may_wait_for_a_request_but_not_hang_in_one(job):
    job.write(
        """\
        import socket, socketserver, threading, time, hangwatch
        hangwatch.start()
        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                print("asked", flush=True)
                time.sleep(999)
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        threading.Timer(6, socket.create_connection, [server.server_address]).start()
        server.serve_forever()
        """
    ).start(options=["--timeout=3s", "--on-hang=kill"])
    assert (job.wait(), job.stdout) == (124, "asked\n")
