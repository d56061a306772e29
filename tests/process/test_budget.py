"""`--collectives auto` hands frequent calls over to Flight Recorder, and harms nothing by that."""

import pytest
from handovers import EAGER, Program
from jobs import WORLD, forked, on_both_backends, torch_release

pytestmark = pytest.mark.skipif(torch_release() < (2, 9), reason="needs torch 2.9")


@on_both_backends
def test_ranks_that_change_at_different_moments_get_the_right_verdict(job):
    Program({"gloo": 2, "nccl": 1}[job.backend], job.backend).check(job)


def test_only_frequent_calls_of_the_main_thread_go_over_and_the_summary_says_so(job):
    job.write(
        WORLD,
        EAGER,
        """\
        def hooked(name):
            return torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect")
        budget.LOOK_EVERY_S = 0
        thread = threading.Thread(target=dist.broadcast, args=(torch.ones(1), 0))
        thread.start(), thread.join()
        while hooked("allreduce_"):
            dist.broadcast(torch.ones(1), 0), dist.barrier(), train(1)
        assert all(map(hooked, ["broadcast_", "barrier", "send", "reduce_"]))
        while not hooked("allreduce_"):
            dist.new_group()
        """,
    )
    del job.env["HANGWATCH_QUIET"]
    assert (job.start(forked(1), []).wait(), job.incidents()) == (0, []), job.stderr
    assert "left to Flight Recorder: all_reduce\n    not checked in those calls" in job.stderr


@pytest.mark.parametrize(
    "setting", [{"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}]
)
def test_without_a_usable_flight_recorder_the_hook_stays_and_its_cost_is_told(job, setting):
    job.write(WORLD, EAGER, "budget.LOOK_EVERY_S = 0\ntrain(99)\nassert not process.rank.poller\n")
    del job.env["HANGWATCH_QUIET"]
    job.env |= setting
    assert job.start(forked(1), []).wait() == 0, job.stderr
    assert "of a rank's time\n    (Flight Recorder could not take over" in job.stderr


def test_kernels_come_and_go_while_other_threads_call_them(job):
    job.write(
        WORLD,
        """\
        from _hangwatch_agent import process
        from _hangwatch_agent.hooks import dispatcher
        hook, done, failures = process.rank.tracker.on_step.__self__._hook, [], []
        threading.excepthook = failures.append
        sys.setswitchinterval(1e-5)
        def plain():
            dist.all_reduce(values := torch.ones(2))
            assert values.tolist() == [1, 1]
        def in_backward():
            weight = torch.ones(2, requires_grad=True)
            weight.register_hook(lambda grad: plain())
            weight.sum().backward()
        def repeat(call):
            while not done:
                call(), time.sleep(0.001)
        threads = [threading.Thread(target=repeat, args=[f]) for f in (plain, plain, in_backward)]
        for thread in threads:
            thread.start()
        removals = 0
        while removals < int(os.environ.get("TEST_REMOVALS", 300)):
            if (moment := dispatcher.quiet_moment()) is not None:
                hook.remove(["allreduce_"], moment)
                removals += bool(hook.unhooked())
                time.sleep(0.0002)
                hook.install()
            time.sleep(0.0002)
        done.append(True)
        for thread in threads:
            thread.join()
        assert not failures, failures
        """,
    )
    job.start(forked(1), []).assert_healthy()
