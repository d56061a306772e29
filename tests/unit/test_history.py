"""`hangwatch history`: the folder of records, the sums, the bad nodes and earlier jobs' folders."""

import json
import math
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from histories import BEGINNING, PLACES, Cluster, fault, run, save

from hangwatch.cli import cli
from hangwatch.history import folder, nodes, reading
from hangwatch.history.overview import summarise
from hangwatch.model.history import Place
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released/job"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "state/hangwatch"


def command(*args):
    return CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False).stdout


def shown(*args):
    return json.loads(command("history", "--json", *args))


def outcomes(*args):
    return [(job["job"], job["outcome"]) for job in shown(*args)["jobs"]]


def suspects(runs):
    return {node.host for node in summarise(runs).nodes if node.suspect}


def test_the_runs_of_a_job_are_one_job_but_namesakes_are_not(state):
    hung = {"outcome": "hung", "faults": [fault(places=PLACES[:1])], "gpu_s": {"stalls": 7200.0}}
    runs = [run("7", **hung), run("7", BEGINNING + 4000, **hung), run("7", BEGINNING + 8000)]
    other = run("7", BEGINNING + 9000, scope="slurm b", **hung | {"faults": [fault(places=PLACES)]})
    save(state, [*runs, other])
    found = shown()
    jobs = [(job["outcome"], job["runs"], job["hangs"], job["ranks"]) for job in found["jobs"]]
    assert (found["format"], jobs) == (1, [("finished", 3, 2, 8), ("hung", 1, 1, 8)])
    places = [(p["file"], p["line"], p["count"], p["jobs"]) for p in found["places"]]
    assert places == [("/app/data.py", 88, 3, 2), ("/app/train.py", 71, 1, 1)]
    assert {use: h for use, h in found["gpu_hours"].items() if h} == {"training": 8, "stalls": 6}
    text = command("history")
    assert "took 43% of them" in text and "1 after a hang" in text and "too few to tell" in text


def test_a_lone_helper_after_the_training_does_not_change_the_outcome():
    runs = [run("7", outcome="crashed"), run("7", BEGINNING + 4000, ranks=1)]
    assert summarise(runs).jobs[0].outcome == "crashed"


def test_only_hangs_of_the_code_have_a_line_that_hangs():
    kinds = [{"effect": "crash"}, {"effect": "advisory"}, {"kind": "node_lost"}]
    assert summarise([run("1", faults=[fault(places=PLACES, **k) for k in kinds])]).places == []


def test_since_keeps_whole_jobs(state):
    old, now = time.time() - 40 * 86400, time.time()
    save(state, [run("1", old), run("2", old), run("2", now - 7200)])
    for span in ("30d", "4W", " 1d 12h", time.strftime("%Y-%m-%d", time.localtime(now - 86400))):
        assert [(job["job"], job["runs"]) for job in shown("--since", span)["jobs"]] == [("2", 2)]
    assert len(outcomes()) == 2 and "is that recent" in command("history", "--since=1m")


@pytest.mark.parametrize("span", ["30", "", "-1d", "month", "1,5d", "0001-01-01", "9" * 99 + "d"])
def test_a_bad_span_is_refused(span):
    with pytest.raises(HangwatchError, match="write 12h, 30d"):
        command("history", f"--since={span}")


def test_no_records_yet_is_no_error_but_a_wrong_folder_is():
    assert shown()["jobs"] == [] and "No job is recorded" in command("history")
    with pytest.raises(HangwatchError, match="cannot read nowhere: No such file"):
        command("history", "nowhere")


def test_a_damaged_record_is_named_and_skipped(state, capfd):
    [good] = save(state, [run("1")]).iterdir()
    data = good.read_bytes()
    good.write_bytes(b"\xef\xbb\xbf" + data + b"\r\n")
    damaged = {
        "run-cut.json": data[:50],
        "run-empty.json": b"",
        "run-newer.json": b'{"format": 2}',
        "run-deep.json": b'{"format":1,"x":' + b"[" * 100_000,
        "run-huge.json": data + b" " * 2**24,
        "run-range.json": data.replace(b'"ranks":8', b'"ranks":-8'),
        "other.json": b"\xff\0",
    }
    for name, content in damaged.items():
        (state / name).write_bytes(content)
    os.mkfifo(state / "run-pipe.json")
    (state / "loop").symlink_to(state)
    (state / "knot").symlink_to("knot")
    assert outcomes() == [("1", "finished")]
    said = capfd.readouterr().err
    assert [said.count(f"{name} is left out: it") for name in damaged] == [1] * len(damaged)
    assert "format 2; upgrade hangwatch" in said


def test_other_peoples_records_are_found_below_a_folder_and_counted_once(tmp_path, state):
    save(state, [run("1")])
    save(tmp_path / "home/ann/.local/state/hangwatch", [run("2"), run("3", outcome="crashed")])
    save(tmp_path / "copy", [run("3", outcome="unknown", updated=BEGINNING)])
    assert sorted(outcomes("copy", "home", "home/ann")) == [("2", "finished"), ("3", "crashed")]


def test_the_setting_moves_the_folder_or_turns_it_off(tmp_path, monkeypatch, state):
    save(tmp_path / "moved", [run("1")])
    assert "1 job on" in command("--history", "moved", "history")
    values = ("OFF", "0", "on", "~/x")
    parsed = [settings.load({}, {"HANGWATCH_HISTORY": value}).history for value in values]
    assert parsed == ["off", "off", None, "~/x"] and folder.location(None) == state
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert folder.location(None) == Path.home() / ".local/state/hangwatch"
    assert folder.location("/scratch/$XDG_STATE_HOME") == Path("/scratch/relative")


def test_a_user_without_a_home_gets_no_folder_named_tilde(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1_987_654_321)
    with pytest.raises(HangwatchError, match="no home folder is known"):
        folder.RecordFile(None).replace(run("1"))
    assert list(tmp_path.iterdir()) == []


def test_many_writers_keep_the_newest_records_and_a_reader_sees_them_whole(state, monkeypatch):
    monkeypatch.setattr(folder, "MAX_RECORDS", 20)
    names = ("a-note.txt", "run-20200101-000000-a.b.draft", "run-20200101-000000-c.d.draft")
    note, in_use, abandoned = (save(state, []) / name for name in names)
    for path in (note, in_use, abandoned):
        path.touch()
    os.utime(abandoned, (0, 0))

    def write(number):
        file = folder.RecordFile(None)
        file.replace(run(str(number), BEGINNING + number))
        reading.read([state], lambda path, why: pytest.fail(f"{path}: {why}"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(60)))
    assert [job for job, _ in outcomes()] == list(map(str, range(40, 60)))
    assert note.exists() and in_use.exists() and not abandoned.exists()


def test_a_record_can_be_taken_back(state):
    file = folder.RecordFile(None)
    file.replace(run("1"))
    file.replace(None)
    assert list(state.iterdir()) == []


def test_users_text_stays_text_in_the_terminal_and_out_of_the_option(state):
    hosts = ["n1;reboot\x1b[2J", *(f"n{index}" for index in range(2, 9))]
    faults = [fault(places=[Place("a\nhangwatch: b", 1)], bad_nodes=hosts[:2])]
    save(state, [run(f"{n}\x07", hosts=hosts, faults=faults, script="\r") for n in range(30)])
    text = command("history")
    assert text.replace("\n", "").isprintable() and text.endswith("\n      --exclude=n2\n")
    assert r"a\nhangwatch: b:1" in text


@pytest.mark.parametrize(
    ("head", "believed"),
    [
        ({}, True),
        ({"updated": BEGINNING + 200}, False),
        ({"outcome": "hung"}, False),
        ({"meeting": "other"}, False),
    ],
)
def test_a_witness_is_believed_only_about_a_head_node_that_fell_silent(head, believed):
    lost = fault(BEGINNING + 100, kind="node_lost", bad_nodes=["10.0.0.1"])
    witness = run("9", host="n2", outcome="hung", faults=[lost], witness=True, meeting="m")
    silent = {"outcome": "unknown", "ended": False, "updated": BEGINNING + 60, "meeting": "m"}
    [job] = summarise([witness, run("1", **silent | head)]).jobs
    assert (job.job, job.bad_nodes) == ("1", ["n1"] if believed else [])


def jobs_on(hosts, count, blaming=(), **fields):
    """Return jobs on the same hosts. The first ones each blame the next node of `blaming`."""
    faults = [[fault(kind="node_lost", bad_nodes=[host])] for host in blaming] + [[]] * count
    return [run(f"{hosts}{n}", hosts=hosts, faults=faults[n], **fields) for n in range(count)]


def test_a_node_is_named_only_with_enough_evidence():
    hosts = ["a", "b", "c", "d"]
    few, many = summarise(jobs_on(hosts, 40, "aaa")), summarise(jobs_on(hosts, 40, "aaaaaa"))
    assert (few.too_few_to_tell, few.exclude) == (True, None)
    assert (many.too_few_to_tell, many.exclude) == (False, "--exclude=a")
    assert (many.nodes[0].jobs, many.nodes[0].blamed, many.nodes[0].expected) == (40, 6, 1.5)
    even = summarise(jobs_on(hosts, 40, "abcd" * 5))
    assert (even.too_few_to_tell, even.exclude) == (False, None)


def test_use_explains_blame_and_so_do_the_size_and_the_length_of_the_jobs():
    others = [one for n in range(20) for one in jobs_on([f"n{n}"], 10, [f"n{n}"] * (n < 5))]
    assert suspects(others + jobs_on(["busy"], 400, ["busy"] * 12)) == set()
    assert suspects(others + jobs_on(["bad"], 10, ["bad"] * 7)) == {"bad"}
    assert suspects(others + jobs_on(["long"], 10, ["long"] * 7, gpu_s={"training": 1e6})) == set()
    large = [f"n{n}" for n in range(64)]
    assert suspects(jobs_on(large, 100) + jobs_on(["a", "b"], 20, "ab" * 6)) == set()


def test_restarts_blame_a_node_once_and_a_worse_node_hides_no_other():
    hosts = list("abcdefgh")
    again = [
        run("1", BEGINNING + n, hosts=hosts, faults=[fault(bad_nodes=["a"])]) for n in range(9)
    ]
    assert suspects(again + jobs_on(hosts, 40)) == set()
    assert suspects(jobs_on(hosts, 90, "a" * 60 + "b" * 7 + "c")) == {"a", "b"}


def test_a_bad_nodes_neighbours_are_not_named_for_the_connections_that_they_share_with_it():
    hosts = [f"n{n}" for n in range(32)]

    def blaming(*pairs):
        faults = [[fault(kind="communication_stall", bad_nodes=pair)] for pair in pairs]
        return [run(str(n), hosts=hosts, faults=own) for n, own in enumerate(faults * 12)]

    assert suspects(blaming(["n4", "n5"], ["n5", "n6"])) == {"n5"}
    assert suspects(blaming(["n4", "n5"], ["n5", "n6"], ["n5"], ["n6"])) == {"n5", "n6"}
    assert suspects(blaming(["n4", "n5"])) == {"n4", "n5"}


def test_a_wrong_address_that_keeps_many_nodes_away_counts_against_none():
    absent = [fault(kind="missing_rank", bad_nodes=["n2", "n3", "n4"])]
    tries = [run(str(n), faults=absent) for n in range(10)]
    found = summarise(tries + jobs_on([f"n{n}" for n in range(1, 8)], 40))
    assert not any(node.blamed for node in found.nodes)
    assert found.jobs[0].hosts == ["n1", "n2", "n3", "n4"]


def test_simulated_clusters():
    cluster = Cluster(nodes=16, jobs=300, bad_rate=0.25)
    for seed in range(12):
        runs, planted = cluster.history(seed, bad=seed % 3)
        assert suspects(runs) == planted


@pytest.mark.parametrize(("hits", "trials", "mean"), [(6, 6, 1.5), (9, 200, 2.0), (70, 100, 50.0)])
def test_the_tail_is_that_of_a_binomial_distribution(hits, trials, mean):
    p, counts = mean / trials, range(hits, trials + 1)
    exact = sum(math.comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in counts)
    assert nodes._chance_of_at_least(hits, trials, mean) == pytest.approx(exact)


def released(name, record=(), incident=()):
    """Copy the released version's folder into hangwatch-logs, with these fields changed."""
    path = shutil.copytree(RELEASED, Path("hangwatch-logs", name))
    for file, fields in (
        ("job.json", {"name": name, **dict(record)}),
        ("incident-0001.json", incident),
    ):
        (path / file).write_text(json.dumps(json.loads((path / file).read_text()) | dict(fields)))
    return path


def test_the_released_versions_folder():
    found = shown(RELEASED)
    assert [(j["job"], j["outcome"], j["ranks"]) for j in found["jobs"]] == [("27181", "hung", 3)]
    assert [(p["file"], p["line"], p["count"]) for p in found["places"]] == [
        ("/app/train.py", 10, 1)
    ]
    assert [(n["host"], n["jobs"], n["blamed"]) for n in found["nodes"]] == [("n1", 1, 0)]
    assert sum(found["gpu_hours"].values()) == pytest.approx(3 * 14.446 / 3600, abs=1e-5)
    assert found["gpu_hours"]["stalls"] == pytest.approx(3 * 11.3 / 3600, abs=1e-5)


def test_the_outcomes_of_earlier_jobs_folders():
    released("1", incident={"resolved": True})
    released("2", {"failed": True}, {"crashed": True})
    released("3", {"steps": 500})  # Its launcher restarted the ranks.
    released("4", {"incidents": [], "slurm": True})  # It was requeued.
    released("5", {"ended": None}, {"resolved": True})
    released("6", {"failed": True}, {"silent": True}).joinpath("standing-0001.txt").touch()
    released("7").joinpath("job.json").unlink()
    assert dict(outcomes("hangwatch-logs")) == {
        **dict.fromkeys("134", "finished"),
        "2": "crashed",
        "5": "unknown",
        "6": "interrupted",
        "7": "hung",
    }
    assert shown("hangwatch-logs")["places"][0]["count"] == 5


def test_the_slowness_of_an_earlier_job_is_read_from_its_snapshot():
    slow = TESTS / "golden/slow/real-host-time-grows"
    trend = json.loads((slow / "input/snapshot.json").read_text())["trend"]
    record = {"steps": trend["since"] + 999, "phases_s": {"train": 3600}}
    path = released("1", record, {"kind": "slowdown", "silent": True})
    shutil.copy(slow / "input/snapshot.json", path / "snapshot-0001.json")
    lost_s = 1000 * (trend["now"]["length_s"] - trend["before"]["length_s"])
    assert shown(path)["gpu_hours"]["slowness"] == pytest.approx(3 * lost_s / 3600, abs=1e-5)


def test_a_job_with_a_record_and_a_folder_counts_once():
    [old] = reading.read([released("1")], print)
    save(Path("records"), [run("1", old.started + 0.5, scope="n1 77")])
    assert outcomes("hangwatch-logs", "records") == [("1", "finished")]


def test_a_damaged_file_in_a_jobs_folder_costs_only_itself(capfd):
    released("1", {"started": "yesterday"})
    released("2", incident={"time": "0001-01-01T00:00:00"})
    released("3").joinpath("incident-0001.json").write_text("{")
    released("4", {"size": 10**400})
    released("5", incident={"waiting": [10**400]}).joinpath("job.json").unlink()
    assert sorted(dict(outcomes("hangwatch-logs"))) == list("12345")
    assert capfd.readouterr().err.count(".json is left out: it is damaged") == 4
