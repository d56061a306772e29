"""The waits of a Ray job: who is blamed, when, and what may be ended for it."""

import msgspec
import pytest
from fake_ray import FakeRay, call, pending, task
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from states import at

from hangwatch.coordinator import actor_status
from hangwatch.coordinator.core import effects
from hangwatch.diagnosis import diagnose
from hangwatch.model import Ending, Error, saved
from hangwatch.model.actors import TRAINING, Work
from hangwatch.report import notices, page, text


def rollout_job(**options):
    """The driver awaits a rollout, beside two idle learners."""
    job = FakeRay(**options).driver(call("Rollout")).add("Rollout", task())
    return job.add("Learner0", rank=0).add("Learner1", rank=1)


def test_a_stuck_actor_is_blamed_and_the_idle_ranks_are_not():
    job = rollout_job()
    assert job.run(9).incidents == []
    assert job.run(30).outcome == ("lagging_rank", ["Rollout"])
    [incident] = job.incidents
    [suspect] = incident.suspects
    assert (suspect.rank, suspect.process, incident.phase) == (None, "actor Rollout", "train")
    assert incident.headline == "actor Rollout is stuck at train.py:101; the driver waits for it"
    assert "Learner" not in text.render(incident, full=True)


def test_a_saved_snapshot_gives_the_same_verdict_and_a_page():
    job = rollout_job().run(15)
    [effect] = job.effects(effects.SaveIncident)
    assert diagnose(saved.read_snapshot(msgspec.json.encode(effect.snapshot))) == effect.verdict
    assert b"actor Rollout" in page.render(job.incidents[0], effect.snapshot, None)


def test_only_progress_on_the_awaited_path_counts():
    job = FakeRay().driver(call("Top")).add("Top", task(Work("task", "leaf")))
    job.add("leaf", task(id="leaf"), kind="task").add("Bystander", task())
    job.moving = {"leaf"}
    assert job.run(100).incidents == []
    job.moving = {"Bystander"}
    assert job.run(15).outcome == ("lagging_rank", ["leaf"])
    job.moving = {"leaf"}
    assert any("moves again" in line or "resolved" in line for line in job.run(5).said)


def test_a_call_that_waits_for_its_argument_or_its_turn_leads_to_the_task_before_it():
    argument = call("Scorer", inputs=(call("Rollout", "second"),))
    job = FakeRay().driver(argument).add("Scorer").add("Rollout", task(id="first"))
    assert job.run(15).outcome == ("lagging_rank", ["Rollout"])


def test_a_parked_task_depends_on_the_whole_job():
    job = FakeRay().driver(call("Buffer")).add("Buffer", task(parked=True)).add("Feeder", task())
    job.moving = {"Feeder"}
    assert job.run(100).incidents == []
    job.moving = set()
    assert job.run(15).outcome == ("lagging_rank", ["Buffer", "Feeder"])
    assert "whether the job needs each suspect" in job.incidents[0].unknown[0]
    assert job.incidents[0].headline.endswith("; the driver waits for actor Buffer")


def test_a_cycle_blames_its_members_and_not_those_that_wait_for_it():
    job = FakeRay().driver(call("A")).add("A", task(call("B"))).add("B", task(call("A", "back")))
    assert job.run(15).outcome == ("deadlock", ["A", "B"])


@pytest.mark.parametrize("driver_gives_up", [False, True])
def test_a_cycle_is_proven_unless_the_driver_could_still_break_it(driver_gives_up):
    job = FakeRay(None, "kill").add("A", task(call("A", "again"), endless=True))
    job.add("driver", task(call("A"), id="script", endless=not driver_gives_up), kind="driver")
    assert [one.proven for one in job.run(4).incidents] == ([] if driver_gives_up else [True])
    assert not job.effects(effects.Kill)
    assert bool(job.run(10).effects(effects.Kill)) != driver_gives_up


def test_a_driver_that_waits_for_nothing_is_blamed_once_nothing_else_moves():
    job = FakeRay().driver().add("Learner0", rank=0).add("Learner1", rank=1)
    job.moving = {"Learner0"}
    assert job.run(100).incidents == []
    job.moving = set()
    assert job.run(15).outcome == ("all_stalled", ["driver"])


def learners(second, **ray):
    """The driver awaits rank 0, which is in a collective that rank 1 has not made."""
    job = FakeRay(on_hang="kill-ranks").driver(call("Learner0"))
    job.add("Learner0", task(), rank=0, calls=6).add("Learner1", *second, rank=1, calls=5, **ray)
    return job.add("Critic0", rank=0, world="b").add("Critic1", rank=1, world="b")


def ended(job):
    kills = job.effects(effects.KillRanks)
    return sorted({name for kill in kills for ids in kill.ids.values() for name in ids})


def test_a_stuck_rank_is_left_to_the_rules_of_its_world():
    job = learners([task()]).run(40)
    assert job.outcome == ("lagging_rank", ["Learner1"])
    assert "rank 0 waits for it in all_reduce #6" in job.incidents[0].headline
    assert "it is Ray's actor Learner" in job.incidents[0].suspects[0].details
    assert ended(job) == ["Learner0", "Learner1"]


def test_a_wait_goes_through_a_process_group_and_on_to_an_actor():
    job = learners([task(call("Reward"))]).add("Reward", task())
    job.moving = {"Reward"}
    assert job.run(100).incidents == []
    job.moving = set()
    assert job.run(15).outcome == ("lagging_rank", ["Reward"])
    assert ended(job) == ["Reward"]


def test_a_call_to_one_rank_may_be_silent_until_somebody_waits_for_it():
    job = rollout_job().add("Learner0", task(), rank=0)
    job.moving = {"Rollout"}
    assert job.run(100).incidents == []
    assert job.driver(call("Learner0")).run(15).outcome == ("lagging_rank", ["Learner0"])


def test_stuck_engines_are_one_incident_although_each_is_a_world():
    job = FakeRay().driver(call("Engine0"), call("Engine1"))
    job.add("Engine0", task(), rank=0, size=1).add("Engine1", task(), rank=0, size=1, world="b")
    assert job.run(30).outcome == ("lagging_rank", ["Engine0", "Engine1"])


def test_a_rank_that_sends_weights_to_a_stuck_engine_is_not_blamed():
    job = learners([task()]).add("Engine", task()).change("Learner1", communicating=True)
    job.driver(call("Learner0"), call("Learner1"), call("Engine"))
    assert job.run(30).outcome == ("lagging_rank", ["Engine"])


def after_quick_steps(job):
    """Let the learners make the steps from which `auto` learns a timeout of 30 s."""
    job.driver(call("Learner0")).add("Rollout")
    job.moving = {"Learner0", "Learner1"}
    for step in range(6, 12):
        job.change("Learner0", step=step).change("Learner1", step=step).run(0.5)
    job.moving = set()
    return job.driver(call("Rollout"))


@pytest.mark.parametrize(
    ("earlier_s", "untried", "timeout_s"), [(0, False, 30), (0, True, 300), (12, False, 120)]
)
def test_auto_gives_a_call_ten_times_its_own_longest_pause(earlier_s, untried, timeout_s):
    job = after_quick_steps(rollout_job(timeout=None))
    job.add("Rollout", task()).run(earlier_s).add("Rollout").run(1)
    job.driver(call("Rollout")).add("Rollout", task(untried=untried))
    assert job.run(timeout_s - 2).incidents == []
    assert job.run(6).outcome == ("lagging_rank", ["Rollout"])


def test_the_caller_is_blamed_for_a_rank_that_it_has_not_called():
    job = learners([]).run(15)
    assert job.outcome == ("deadlock", ["driver"])
    assert "rank 1 (actor Learner) has not been called" in job.incidents[0].headline
    assert ended(job) == []


def test_a_driver_that_is_stuck_before_it_calls_a_rank_holds_up_that_ranks_peers():
    job = learners([]).driver().run(15)
    assert job.outcome == ("lagging_rank", ["driver"])
    assert job.incidents[0].headline.endswith("; rank 0 (actor Learner) waits for it")


def test_an_idle_rank_is_blamed_if_its_task_has_raised():
    job = learners([], raised=True)
    job.errors["Learner1"] = Error("ValueError: bad batch", (at(7),))
    assert job.run(15).outcome == ("rank_exited", ["Learner1"])
    assert job.incidents[0].suspects[0].line == 7


@pytest.mark.parametrize(("finished", "blamed"), [(7, "Learner1"), (6, "driver")])
def test_a_rank_that_has_returned_from_its_peers_call_is_blamed(finished, blamed):
    job = learners([], last_ended=("go", finished)).add("Learner0", task(number=7), rank=0, calls=6)
    assert job.run(15).outcome[1] == [blamed]


@pytest.mark.parametrize(("calls_others", "blamed"), [(False, []), (True, ["Monitor"])])
def test_a_task_without_which_the_job_has_trained_on_is_a_bystander(calls_others, blamed):
    job = FakeRay().driver().add("Monitor", task(), has_submitted=calls_others)
    job.add("Learner0", rank=0).add("Learner1", rank=1).moving = {"Learner0", "Learner1"}
    job.run(20).moving = set()
    assert job.run(15).outcome[1] == [*blamed, "driver"]


def test_a_wait_that_ends_in_one_of_rays_queues_is_shown_beside_the_stuck_feeder():
    job = FakeRay().driver(call("Queue")).add("Queue", task(parked=True), module="ray.util.queue")
    assert job.add("Feeder", task()).run(15).outcome == ("lagging_rank", ["Feeder"])
    assert job.incidents[0].headline.endswith("; the driver waits for actor Queue")


def test_ray_trains_own_actors_are_never_blamed():
    job = FakeRay().driver(call("Controller"))
    job.add("Controller", task(parked=True), module="ray.train.v2")
    job.add("Barrier", task(parked=True), module="ray.train.v2")
    job.add("Worker0", task(call("Barrier"), id=TRAINING), rank=0, module="ray.train.v2")
    job.add("Worker1", task(id=TRAINING), rank=1, module="ray.train.v2")
    assert job.run(30).outcome[1] == ["Worker1"]
    waiting = FakeRay().driver(call("Controller"))
    waiting.add("Controller", task(pending("group", kind="group")), module="ray.train.v2")
    assert waiting.run(30).outcome == ("missing_rank", ["driver"])


def test_pending_work_blames_its_caller_and_names_what_it_lacks():
    job = FakeRay().driver(call("Top")).add("Top", task(pending("Big", kind="actor")))
    job.add("Bystander", task()).moving = {"Bystander"}
    assert job.run(15).outcome == ("missing_rank", ["Top"])
    assert "actor Big, which Ray cannot schedule for lack of GPU" in job.incidents[0].headline


def test_work_that_waits_for_resources_in_use_is_healthy_while_their_holder_moves():
    job = FakeRay().driver(pending("score", "CPU", total=2)).add("holder", task(), kind="task")
    job.moving = {"holder"}
    assert job.run(100).incidents == []
    job.moving = set()
    assert job.run(15).outcome == ("lagging_rank", ["holder"])


@pytest.mark.parametrize(
    ("awaited", "timeout", "killed"),
    [(pending("score"), None, False), (pending("score"), 10.0, True), (call("Gen"), None, True)],
)
def test_pending_work_is_never_ended_under_auto(awaited, timeout, killed):
    job = FakeRay(timeout, "kill").driver(awaited).add("Gen", task()).run(600)
    assert len(job.incidents) == 1
    assert bool(job.effects(effects.Kill)) == killed


def test_work_that_no_watched_process_runs_is_no_hang_under_auto():
    job = FakeRay(None, "kill").driver(call("Foreign")).run(600)
    assert job.incidents == []
    [line] = job.said
    assert "no watched process runs Foreign.go" in line
    assert FakeRay().driver(call("Foreign")).run(15).outcome == ("all_stalled", ["driver"])


def test_a_worker_that_may_be_starting_gets_five_times_the_timeout():
    job = FakeRay().driver(Work("actor", "go", "Slow", "Slow"))
    assert job.run(45).incidents == []
    assert job.run(10).outcome == ("all_stalled", ["driver"])


@pytest.mark.parametrize("on_call", [True, False])
def test_an_engine_that_an_actor_has_started_may_idle_before_any_step(on_call):
    job = FakeRay().driver().add("engine", rank=0, size=1)
    job.change("engine", ray=None, step=0, phase="startup", on_call=on_call).moving = {"driver"}
    assert len(job.run(30).incidents) == (not on_call)


def test_kill_ranks_spares_a_detached_actor():
    job = rollout_job(on_hang="kill-ranks").add("Rollout", task(), detached=True).run(15)
    assert job.outcome == ("lagging_rank", ["Rollout"])
    assert ended(job) == []


def test_a_timeout_that_the_driver_declares_holds_for_what_it_awaits():
    job = rollout_job().change("driver", phase="eval", timeout_s=60.0)
    assert job.run(55).incidents == []
    assert job.run(10).incidents[0].phase == "eval"


def end(job, status, error="ActorDiedError", **ray):
    job.add("driver", kind="driver", lost_worker=bool(status), **ray)
    job.endings["driver"] = Ending("exception" if status else "return", 0.0, "train", status)
    job.endings["driver"].error = Error(error) if status else None
    job.change("driver", left=True, dead=True, failed=bool(status)).status = status
    [exit] = job.run(5).effects(effects.Exit)
    return notices.summary_text(exit.summary)


@pytest.mark.parametrize(
    ("status", "deaths", "reported"),
    [(1, ("Rollout",), True), (1, (), False), (0, ("Rollout",), False)],
)
def test_a_death_is_a_crash_only_if_ray_did_not_want_it_and_the_job_fails(status, deaths, reported):
    job = rollout_job().run(2)
    job.endings["Rollout"] = Ending("signal", 0.0, "startup", signal=9)
    for name in ("Rollout", "Learner0", "Learner1"):
        job.change(name, dead=True)
    end(job.run(2), status, deaths=deaths)
    headlines = [text.label(one) + ": " + one.headline for one in job.incidents]
    crash = "CRASH in train, step 5: actor Rollout died of SIGKILL; the driver failed for that"
    assert headlines == [crash] * reported
    assert "Rollout" not in job.beats


@pytest.mark.parametrize(
    ("passed_on", "blamed"), [("ValueError: bad batch", [7]), ("KeyError", [])]
)
def test_an_exception_is_a_crash_only_if_it_has_ended_the_driver(passed_on, blamed):
    job = FakeRay().driver().add("Scorer", raised=True).run(2)
    job.errors["Scorer"] = Error("ValueError: bad batch", (at(7),))
    end(job, 1, f"RayTaskError: ray::Scorer.go() ... {passed_on}")
    assert [one.line for incident in job.incidents for one in incident.suspects] == blamed


def test_the_summary_says_so_only_if_workers_were_not_reached():
    alone = FakeRay().add("driver", kind="driver", has_submitted=True).change("driver", step=3)
    assert "not watched: Ray's workers" in end(alone.run(2), 0)
    for created, unwatched in ((("Gen",), False), (("Gen", "Far"), True)):
        job = FakeRay().add("driver", kind="driver", has_submitted=True, created=created).add("Gen")
        summary = end(job.run(12), 0)
        assert ("not watched: 1 of the job's actors" in summary) == unwatched
        assert " rank" not in summary.partition("\n")[0]
        assert ("watch" in summary.partition("\n")[2]) == unwatched


def test_status_lists_each_process_under_its_name():
    job = rollout_job().run(5)
    rows = actor_status.rows(job.core.job, job.now)
    assert [(row.name, row.state, row.waits_for, row.ranks) for row in rows] == [
        ("actor Rollout", "awaited", None, []),
        ("driver", "waiting", "actor Rollout", []),
        ("actor Learner", "idle", None, [0, 1]),
    ]


NAMES = ("A0", "A1", "B", "C")
works = st.one_of(
    st.builds(call, st.sampled_from((*NAMES, "Foreign")), st.sampled_from(("go", "later"))),
    st.builds(pending, st.just("score"), total=st.sampled_from((0.0, 2.0))),
    st.just(replace(pending("Big", kind="actor"), lacks=())),
)
awaits = st.lists(works, max_size=2)
tasks = st.builds(lambda awaited, parked: task(*awaited, parked=parked), awaits, st.booleans())
actors = st.tuples(st.lists(tasks, max_size=1), st.integers(5, 6), st.booleans())


@given(awaits, st.tuples(*[actors] * len(NAMES)))
def test_any_job_that_stands_still_gets_one_incident_that_blames_no_idle_actor(awaited, others):
    job = FakeRay().driver(*awaited)
    for rank, (name, (running, calls, builtin)) in enumerate(zip(NAMES, others, strict=True)):
        module = "ray.util" if builtin else "train"
        job.add(name, *running, rank=rank if rank < 2 else None, calls=calls, module=module)
    _, blamed = job.run(60, until=lambda: job.core.job.incidents.all).run(3).outcome
    assert blamed
    assert all(job.beats[name].ray.tasks for name in blamed)
