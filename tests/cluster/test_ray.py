"""Real Ray: one that the driver starts, and a cluster of two nodes that is already running."""

import pytest
from jobs import KILL, QUICK, until
from ray_jobs import HEAD, PRELUDE, another_job, ray_ready, run_on, start_cluster, status

pytestmark = pytest.mark.usefixtures("ray_network")


@pytest.fixture
def ray_network(network):
    with ray_ready(network):
        yield network


LOCAL = """
start_ray()

@ray.remote(runtime_env={"env_vars": {"PYTHONPATH": "/nowhere"}})
def leaf():
    while not released("nested"): time.sleep(0.1)  # leaf
@ray.remote(num_cpus=0, max_restarts=1, max_concurrency=2)
class Threaded:
    def ping(self): pass
    def stream(self): yield from (n for n in range(3))
    def relay(self): return ray.get([ray.put(1), leaf.remote()])
    def block(self):
        print("blocks", flush=True)
        time.sleep(9999)  # threaded
@actor
class Async:
    async def ping(self): pass
    async def relay(self, other): await asyncio.gather(other.relay.remote())
    async def block(self):
        await asyncio.sleep(9999)  # async
    async def crash(self):
        os._exit(1)  # crash
@ray.remote(num_gpus=1)
def score(): pass

threaded, eventful = Threaded.remote(), Async.remote()
ray.get([threaded.ping.remote(), eventful.ping.remote()])
assert [ray.get(one) for one in threaded.stream.remote()] == [0, 1, 2]
hangwatch.step()

def poll(ref, name):
    while not (ray.wait([ref], timeout=0.2)[0] or released(name)): pass  # poll
def go_on():
    for _ in range(15):
        ray.get(eventful.ping.remote())
        time.sleep(0.2)

ray.get(eventful.relay.remote(threaded))
go_on()
poll(eventful.block.remote(), "async")
go_on()
poll(score.remote(), "pending")
go_on()
caller = threading.Thread(target=poll, args=(threaded.block.remote(), "threaded"))
caller.start(), caller.join()
ray.kill(threaded)
go_on()
ray.get(eventful.crash.remote())
"""


def suspects(incident):
    return [(one["rank"], one["process"], one["line"]) for one in incident["suspects"]]


def test_each_wait_is_followed_to_its_end_in_a_local_ray(network):
    job = network.alpha.write(PRELUDE, LOCAL).start(options=QUICK)

    def reported(number):
        return job.until(lambda: job.incidents()[number - 1 :], f"incident {number}")[0]

    def release(name):
        (job.folder / name).touch()

    nested = reported(1)
    assert suspects(nested) == [(None, "task leaf", job.line("leaf"))]
    assert (nested["kind"], nested["phase"]) == ("lagging_rank", "train")
    assert ["Async" in nested["evidence"][0], "Threaded" in nested["evidence"][1]] == [True, True]
    rows = {row["name"]: row["state"] for row in status(job)["actors"]}
    assert rows == {
        "task leaf": "suspect",
        "driver": "waiting",
        "actor Async": "waiting",
        "actor Threaded": "waiting",
    }
    dump = run_on(job, "hangwatch", "dump", "out")
    assert all(name in dump for name in rows)
    release("nested")

    assert suspects(reported(2)) == [(None, "actor Async", job.line("async"))]
    release("async")

    pending = reported(3)
    assert suspects(pending) == [(None, "driver", job.line("poll"))]
    assert "task score, which Ray cannot schedule for lack of GPU" in pending["headline"]
    release("pending")

    assert suspects(reported(4)) == [(None, "actor Threaded", job.line("threaded"))]
    release("threaded")

    assert job.wait() == 1
    *hangs, crash = job.incidents()
    assert [one["resolved"] for one in hangs] == [True] * 4
    assert (crash["kind"], crash["crashed"]) == ("rank_exited", True)
    assert suspects(crash) == [(None, "actor Async", job.line("crash"))]
    assert "not fully watched" not in job.stderr


ON_CLUSTER = f"""
ray.init(address="{HEAD}", namespace="shared")
@ray.remote(num_cpus=0, resources={{"beta": 1}})
class Far:
    def pid(self): return os.getpid()
    def block(self):
        time.sleep(9999)  # far
"""
NEIGHBOUR = """
far = Far.remote()
pid = ray.get(far.pid.remote())
far.block.remote()
print("running", flush=True)
while not released("end"): time.sleep(0.1)
detached = ray.get_actor("store")
ray.get(detached.pid.remote())
assert len([n for n in ray.nodes() if n["Alive"]]) == 2
assert not ray.wait([far.block.remote()], timeout=1)[0]  # It would be ready if the actor were dead.
"""
LEARNERS = """
print(ray.get_runtime_context().runtime_env, flush=True)
@actor
class Learner:
    def __init__(self, rank):
        import torch, torch.distributed as dist
        self.rank, self.reduce = rank, lambda: dist.all_reduce(torch.ones(2))
        dist.init_process_group("gloo", "tcp://alpha:29500", rank=rank, world_size=2)
    def update(self, step):
        if (step, self.rank) == (3, 1):
            time.sleep(9999)  # here
        self.reduce()
        hangwatch.step()
store = Far.options(name="store", lifetime="detached").remote()
ray.get(store.pid.remote())
hosts = ("alpha", "beta")
learners = [Learner.options(resources={host: 1}).remote(n) for n, host in enumerate(hosts)]
for step in range(5):
    ray.get([learner.update.remote(step) for learner in learners])
"""
RESTARTED = """
far = Far.options(max_restarts=1).remote()
before = ray.get(far.pid.remote())
hangwatch.step()
try:
    ray.get(far.block.remote())
except ray.exceptions.RayActorError:
    with hangwatch.phase("startup"):
        assert ray.get(far.pid.options(max_task_retries=-1).remote()) != before
"""


def test_a_running_cluster_is_watched_and_only_the_jobs_own_workers_are_ended(network):
    alpha, beta = network.hosts
    start_cluster(network)
    # The neighbour has no prefix, and is watched as a job of its own that may never time out.
    neighbour = another_job(alpha, "neighbour").write(PRELUDE, ON_CLUSTER, NEIGHBOUR)
    script = 'eval "$(hangwatch --timeout off --out out env)" && exec python train.py'
    neighbour.launch(["sh", "-c", script]).printed("running")

    alpha.env["HANGWATCH_SECRET"] = "only-the-driver-knows"
    alpha.write(PRELUDE, ON_CLUSTER, LEARNERS).start(options=KILL)
    assert alpha.wait() == 124
    [incident] = alpha.incidents()
    assert suspects(incident) == [(1, "rank", alpha.line())]
    assert incident["suspects"][0]["host"] == "beta"
    assert "_HANGWATCH_SITE" in alpha.stdout
    assert "only-the-driver-knows" not in alpha.stdout and "KEY" not in alpha.stdout

    again = another_job(alpha, "again").write(PRELUDE, ON_CLUSTER, RESTARTED)
    del again.env["HANGWATCH_QUIET"]
    assert again.start(options=(*QUICK, "--on-hang", "kill-ranks")).wait() == 0, again.stderr
    assert [suspects(one) for one in again.incidents()] == [
        [(None, "actor Far", again.line("far"))]
    ]
    assert "not watched" not in again.stderr

    names = [row["name"] for row in status(neighbour)["actors"]]
    assert sorted(names) == ["actor Far", "driver"]
    (neighbour.folder / "end").touch()
    assert (neighbour.wait(), neighbour.incidents()) == (0, []), neighbour.stderr
    for host in (alpha, beta):
        until(lambda host=host: not any("import hangwatch" in c for c in host.running().values()))
