"""Jobs that end with status 0 short of their plan, and jobs that stop because they mean to."""

import pytest
from jobs import WORLD, summary, torchrun

PLAIN = """\
from tqdm import tqdm
TOTAL = 100
def batches(count=45):
    yield from range(count)
"""
TORCH = """\
import torch
from tqdm import tqdm
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight])
loader = torch.utils.data.DataLoader(range(15))
bar = tqdm(total=100, disable=True)
def train_step():
    weight.sum().backward()
    optimizer.step()
    bar.update(1)
"""
SHORT = {
    "a generator": PLAIN + "for batch in tqdm(batches(), total=TOTAL):  # here\n    pass\n",
    "a check for the total": PLAIN
    + """\
bar = tqdm(total=TOTAL)
for step, batch in enumerate(batches()):  # here
    bar.update()
    if step >= TOTAL:
        break
""",
    "next": PLAIN
    + """\
data = batches()
for step in tqdm(range(TOTAL)):  # here
    try:
        next(data)
    except StopIteration:
        break
""",
    "too few epochs": TORCH
    + """\
epoch = 0
while epoch < 3:
    epoch += 1
    if weight.isinf():
        raise ValueError
    for batch in loader:  # here
        train_step()
        if weight.isnan():
            break
""",
}
MEANT = {
    "a break": PLAIN + "for b in tqdm(batches(99), total=TOTAL):\n    if b == 30:\n        break\n",
    "a resumed range": PLAIN
    + "bar = tqdm(total=TOTAL)\nfor _ in range(60, 100):\n    bar.update()\n",
    "a bar that starts full": PLAIN + "for _ in tqdm(batches(), total=45, initial=45):\n    pass\n",
    "a bar past its total": PLAIN + "for _ in tqdm(batches(), total=9):\n    pass\n",
    "patience at an epoch's end": TORCH
    + """\
for epoch in range(9):
    for batch in loader:
        train_step()
    if weight < 0.98:
        break
""",
    "a test against 0": TORCH
    + """\
for batch in tqdm(loader, disable=len(weight) != 0):
    train_step()
    if batch % 7 == 0 and batch:
        break
""",
    "an exception": PLAIN
    + """\
try:
    for batch in tqdm(batches(99), total=TOTAL):
        1 / (batch - 30)
except ZeroDivisionError:
    pass
""",
    "a break and then an evaluation": TORCH
    + """\
for batch in loader:
    train_step()
    if batch == 7:
        break
for batch in loader:
    pass
""",
}


@pytest.mark.parametrize("case", SHORT)
def test_data_that_runs_out(job, case):
    assert job.write(SHORT[case]).start(options=["--on-hang=kill"]).wait() == 0
    [incident] = job.incidents()
    assert summary(incident) == ("early_exit", "train", [(0, job.line())])
    assert "status 0 at step 45 of 100: its data ran out" in incident["headline"]


@pytest.mark.parametrize("case", MEANT)
def test_stopping_on_purpose(job, case):
    job.write(MEANT[case]).start(options=[]).assert_healthy()


TRAINER = """\
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}
class Stream(torch.utils.data.IterableDataset):
    rows = iter([{"x": torch.ones(2)}] * 45)
    def __iter__(self):
        return self.rows
class Enough(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == STOP
args = TrainingArguments("run", max_steps=100, per_device_train_batch_size=1, use_cpu=True)
args.accelerator_config.dispatch_batches = False
Trainer(Model(2, 1), args, train_dataset=Stream(), callbacks=[Enough()]).train()  # here
"""
LIGHTNING = """\
import torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        self.trainer.should_stop = index == STOP
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(max_steps=100, max_epochs=1, logger=False, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(45, 2)))  # here
"""


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["transformers", "lightning"])
def test_a_trainer_short_of_its_max_steps(job, script):
    job.write("STOP = 20\n", script).start(options=[]).assert_healthy()
    assert job.write("STOP = None\n", script).start(options=[]).wait() == 0
    [incident] = job.incidents()
    assert summary(incident) == ("early_exit", "train", [(0, job.line())])
    assert "at step 45 of 100" in incident["headline"]


@pytest.mark.parametrize(("who", "expected"), [("rank == 1", 1), ("True", 0)])
def test_sys_exit_on_some_ranks_and_on_all(job, who, expected):
    job.write(
        WORLD,
        f"""\
        train(45)
        dist.barrier()
        if {who}:
            sys.exit(0)  # here
        for _ in range(55):
            hangwatch.step()
        """,
    )
    assert job.start(torchrun(2), []).wait() == 0
    found = [summary(incident) for incident in job.incidents()]
    assert found == [("early_exit", "train", [(1, job.line())])] * expected
