"""Whatever a job does, and whatever befalls its agent, it ends as it would have alone."""

import os
import signal
from pathlib import Path

import pytest
from jobs import blamed, torchrun, training_python, until

from hangwatch.agent import layout
from hangwatch.node import journal_guard
from hangwatch.node.tracker import RankTracker
from hangwatch.probes import procfs

TRAINING = """\
import hashlib, os, sys, threading, time
import torch, torch.distributed as dist
import hangwatch
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def train(steps=2):
    for batch in torch.utils.data.DataLoader(torch.randn(steps * 4, 8), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        hangwatch.step()
def tell(*words):
    weights = b"".join(p.detach().numpy().tobytes() for p in net.parameters())
    if rank == 0:
        print(*words, hashlib.sha256(weights).hexdigest()[:16], flush=True)
agent = sys.modules.get("_hangwatch_agent")
"""
HABITS = """\
import io, multiprocessing, pdb, signal, subprocess
def total(group=None):
    value = torch.ones(1)
    dist.all_reduce(value, group=group)
    return value.item()

for method in ("fork", "spawn"):
    child = multiprocessing.get_context(method).Process(target=sys.exit, args=(4,))
    main, sys.modules["__main__"] = sys.modules["__main__"], type(sys)("__main__")
    child.start()  # It is not to import this script.
    sys.modules["__main__"] = main
    train()
    child.join()
    tell(method, child.exitcode)
if not (pid := os.fork()):
    with hangwatch.phase("eval"):
        hangwatch.step()
    os._exit(5)
tell("bare fork", os.waitpid(pid, 0)[1], subprocess.call([sys.executable, "-c", "exit(6)"]))

sums = []
threads = [
    threading.Thread(target=lambda g: sums.append(sum(total(g) for _ in range(50))), args=(group,))
    for group in [dist.new_group() for _ in range(3)]
]
for thread in threads:
    thread.start()
train()
for thread in threads:
    thread.join()
tell("threads", sums)

done = threading.Event()
threading.Thread(target=done.wait).start()
during = []
def probe(gradient):
    during.append(sys.getswitchinterval())
def fail(gradient):
    raise KeyError
for action in (probe, lambda gradient: sys.setswitchinterval(0.004321), probe):
    with net[0].weight.register_hook(action):
        train()
    tell("interval", sys.getswitchinterval())
broken = torch.ones(1, requires_grad=True)
broken.register_hook(fail)
try:
    broken.sum().backward()
except KeyError:
    tell("interval", sys.getswitchinterval())
assert (max(during) < 0.001) == bool(agent), during
done.set()

ticks = []
def tick(*_):
    with hangwatch.phase("train"):
        ticks.append(1)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
signal.signal(signal.SIGALRM, tick)
signal.signal(signal.SIGUSR1, lambda *_: sums.append(total()))
tick()
train()
signal.raise_signal(signal.SIGUSR1)
while len(ticks) < 3:
    time.sleep(0.002)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
tell("signals", sums[-1])

orders = io.StringIO("step\\n" * 300 + "where\\ncontinue\\n")
pdb.Pdb(stdin=orders, stdout=io.StringIO(), nosigint=True, readrc=False).runcall(total)
class Quitting(pdb.Pdb):
    def user_call(self, frame, arguments):
        if frame.f_code.co_name == ("declared_step" if agent else "_agent"):
            self.set_quit()
    def user_line(self, frame): pass
    def user_return(self, frame, value): pass
tell("quit", Quitting(nosigint=True, readrc=False).runcall(lambda: hangwatch.step() or "went on"))
def trace(frame, event, argument):
    frame.f_locals
    return trace
sys.settrace(trace)
train()
tell("debugger", sys.gettrace() is trace)
sys.settrace(None)

with torch.profiler.profile(record_shapes=True, with_stack=True) as profile:
    train()
tell("profiler", sum(event.name == "c10d::allreduce_" for event in profile.events()))

def broken(*args, **kwargs):
    raise ZeroDivisionError
if agent:
    work, journal = type(agent.process.tracker), type(agent.process.rank.journal)
    work.progress = work.enter_phase = journal.issue_kind = journal.retract = broken
with hangwatch.phase("train"):
    train()
net.eval()
try:
    dist.broadcast(torch.ones(1), src=7)
except (RuntimeError, ValueError) as error:
    tell("hooks that raise", type(error).__name__, total(dist.new_group()))
dist.barrier()
dist.destroy_process_group()
"""
GROUPS = """\
backend = dist.new_group()._get_backend(torch.device("cpu"))  # It is slow to make a new one.
name = "shared" * 40  # so long that the journal fills up
dist.Backend.register_backend(name, lambda *args: backend, devices=["cpu"])
for _ in range(2000):
    group = dist.new_group(backend=name)
    dist.all_reduce(net[0].bias.data, group=group)
    dist.destroy_process_group(group)
train()
tell("groups")
assert not agent or agent.process.rank.journal.counters[agent.layout.BROKEN]
dist.destroy_process_group()
sys.exit(3)
"""


def compare(job, command, status=0):
    assert job.launch(command).wait() == status, job.stderr
    alone = job.stdout
    assert job.start(command, ["--on-hang", "kill"]).wait() == status, job.stderr
    assert (job.stdout, job.incidents()) == (alone, [])
    return alone


def test_a_job_with_many_habits_and_at_last_a_broken_agent(job):
    job.write(TRAINING, HABITS)
    assert "hooks that raise" in compare(job, torchrun(2))
    assert len(job.said) == 2  # once a rank
    assert all("not fully watched: ZeroDivisionError" in line for line in job.said)


def test_thousands_of_groups(job):
    job.env |= {"RANK": "0", "WORLD_SIZE": "1"}
    job.write(TRAINING.replace('"gloo"', '"gloo", None, None, 1, 0, dist.HashStore()'), GROUPS)
    assert "groups" in compare(job, [training_python(), "train.py"], status=3)
    assert job.said == []


STEPPING = """\
import os, sys, time, hangwatch
from tqdm import trange
def train():
    with hangwatch.phase("train"):
        for _ in trange(300, disable=True):
            pass
        hangwatch.step()
train()
print(os.getpid(), os.environ["_HANGWATCH_RUN_DIR"], flush=True)
while not os.path.exists("go"):
    with hangwatch.phase("train"):
        time.sleep(0.02)
train()
"""


def hidden_journal(job):
    """The rank's pid, and the file that bears its journal's name once the relay has taken it."""
    job.printed("\n")
    pid, run_dir = job.stdout.split()
    [path] = Path(run_dir).glob("*.journal")
    job.until(lambda: not path.stat().st_size, "the relay")
    return int(pid), path


def test_a_journal_that_is_truncated_and_overwritten_still_tells_of_a_hang(job):
    job.write(STEPPING, "with hangwatch.phase('train', timeout=1):\n    time.sleep(999)  # here\n")
    _, path = hidden_journal(job.start(options=["--timeout", "2m"]))
    path.write_bytes(b"\xff" * layout.SIZE)
    os.truncate(path, 0)
    os.kill(job.helper("node.relay"), signal.SIGKILL)  # Its successor must find the journal too.
    (job.folder / "go").touch()
    assert blamed(job.verdict()) == [(0, job.line())]


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_journal_whose_very_pages_are_overwritten(job, filler):
    job.write(STEPPING, "sys.exit(3)\n")
    _, path = hidden_journal(job.start(options=["--on-hang=kill"]))
    pages = journal_guard.locate(path)
    pages.chmod(0o600)
    with open(pages, "r+b", buffering=0) as file:
        file.write(filler * layout.SIZE)
    (job.folder / "go").touch()
    assert (job.wait(), job.incidents()) == (3, [])
    assert "Traceback" not in job.stderr and len(job.said) <= 1


def test_a_rank_that_ends_while_no_relay_runs_leaves_its_journal(job):
    job.write(STEPPING, "sys.exit(3)\n")
    pid, path = hidden_journal(job.start(["sh", "-c", "python train.py; read line"], []))
    relay = job.helper("node.relay")
    os.kill(relay, signal.SIGSTOP)
    (job.folder / "go").touch()
    until(lambda: not procfs.alive(pid))
    watched = RankTracker(path, "host", 0.0)
    watched.journal.close()
    os.kill(relay, signal.SIGCONT)
    assert (watched.ending.how, watched.ending.status) == ("sys.exit", 3)
