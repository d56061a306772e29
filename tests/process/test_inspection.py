"""Asking a rank for its stacks changes nothing in it."""

from hangwatch.agent import layout

SCRIPT = f"""\
import os, signal, sys, time
agent = sys.modules["_hangwatch_agent.process"]

def tick():
    "Ask for the stacks, which the agent gives after it has taken a sample."
    answer = f"{{agent.run_dir}}/{{os.getpid()}}.answer"
    signal.pthread_kill(agent.endpoint.agent_thread, {layout.ASK_SIGNAL})
    while not os.path.exists(answer):
        time.sleep(0.01)
    os.remove(answer)
    return agent.tracker.counters[{layout.PROGRESS}]

while agent.endpoint.agent_thread is None:
    time.sleep(0.01)
sys.modules["_thread"].get_ident = lambda: 7  # as gevent does
print(tick() == tick() == tick())
"""


def test_it_is_no_progress_and_imports_none_of_the_jobs_files(job):
    job.env |= {"RANK": "0", "WORLD_SIZE": "1"}
    job.write("print('imported')", name="dis.py")
    job.write(SCRIPT).start(options=["--timeout=1h"]).assert_healthy()
    assert job.stdout.split() == ["True"]
