"""How the report page behaves in a real browser, and that a wheel includes its templates."""

import re
import shutil
import subprocess
import sys
import zipfile

import histories
import msgspec
import pages
import pytest
from jobs import ROOT, needs
from pages import LIMIT, hang, mismatch, record_of, slowdown, stuck_job, with_suffix
from states import channel, snapshot, state

from hangwatch.history.overview import summarise
from hangwatch.model.history import Place
from hangwatch.report import page
from hangwatch.report.page import history
from hangwatch.runtime import words

HOSTILE = (
    "\"'></title></style></svg><script>document.title='ran'</script><img src=leak.png>"
    "{{7*7}}&amp;数据\x1b[2J\u202e\ud800"
)


def deadlock():
    """Three ranks in a ring, and a fourth that waits for one of them."""
    groups = [channel(sorted((rank, (rank + 1) % 3)), f"g{rank}") for rank in range(3)]
    groups.append(channel((0, 3), "outer"))
    return snapshot(*(state(rank, [(on, "barrier", 10)]) for rank, on in enumerate(groups)))


def test_a_wheel_has_the_templates(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=junk)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)
    templates = {str(p.relative_to(ROOT)) for p in ROOT.glob("hangwatch/report/page/templates/*")}
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert templates and templates <= set(wheel.namelist())


@pytest.fixture(scope="module")
def browser():
    needs("chromium")
    with pages.chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. It must ask for nothing else, and break no rule of its policy."""
    tab, path, asked, logged = browser.new_page(), tmp_path / "report.html", set(), []
    tab.set_default_timeout(120_000)
    tab.on("request", lambda request: asked.add(request.url))
    tab.on("console", lambda message: logged.append(message.text))

    def show(*parts, render=page.render):
        path.write_bytes(render(*parts))
        tab.goto(path.as_uri())
        return tab

    show.logged = logged
    yield show
    tab.close()
    assert (asked, logged) == ({path.as_uri()}, [])


OPEN_ALL = "document.querySelectorAll('details').forEach(one => one.open = true)"
TAGS = "[...new Set([...document.querySelectorAll('*')].map(one => one.localName))].sort()"
SPILLS = "document.documentElement.scrollWidth > innerWidth"


def test_hostile_text_stays_text(show):
    for parts in (hang(stuck_job(256, 21)), slowdown()):
        tags = show(*parts).evaluate(TAGS)
        tab = show(*with_suffix(parts, HOSTILE))
        tab.evaluate(OPEN_ALL)
        assert tab.evaluate(TAGS) == tags and "script" not in tags
        assert words.plain(HOSTILE) in tab.title()
        for section in ("verdict", "ranks", "setup"):
            assert words.plain(HOSTILE) in tab.inner_text(f"#{section}")
        assert not {"\x1b", "\u202e", "\ufffd"} & set(tab.content())
        assert not tab.evaluate(SPILLS)


def test_the_policy_would_stop_a_script(show):
    tab = show(None, None, None)
    with tab.expect_console_message():
        tab.evaluate("""() => {
            const script = document.createElement('script');
            script.textContent = 'window.ran = true';
            document.body.append(script);
        }""")
    assert tab.evaluate("window.ran") is None and "Content Security Policy" in show.logged.pop()


def test_the_keyboard_reaches_and_opens_everything(show):
    tab = show(*hang(stuck_job(16, 3)))
    focus = """() => {
        const one = document.activeElement;
        one.reached = true;
        const closed = one.localName == 'summary' && !one.parentNode.open;
        return [one.localName, closed, getComputedStyle(one).outlineStyle];
    }"""
    for _ in range(tab.locator("a, summary, .wide").count()):
        tab.keyboard.press("Tab")
        name, closed, outline = tab.evaluate(focus)
        assert outline == "solid", name
        if closed:
            tab.keyboard.press("Enter")
    assert tab.evaluate("[...document.querySelectorAll('a, summary, .wide')].every(e => e.reached)")
    assert tab.locator("details:not([open])").count() == 0
    tab.locator("nav a", has_text="Stacks").press("Enter")
    tab.locator("#stacks:focus").wait_for()


CONTRASTS = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => c / 255)
        .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
        .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0);
    const behind = one => {
        const colour = getComputedStyle(one).backgroundColor;
        return colour == 'rgba(0, 0, 0, 0)' ? behind(one.parentElement) : colour;
    };
    const texts = [...document.body.querySelectorAll(':not(title)')]
        .filter(one => [...one.childNodes].some(n => n.nodeType == 3 && n.data.trim()));
    const ratios = texts.map(one => {
        const style = getComputedStyle(one);
        const ink = one.localName == 'text' ? style.fill : style.color;
        const [a, b] = [light(ink) + 0.05, light(behind(one)) + 0.05];
        return [Math.max(a / b, b / a), one.textContent];
    });
    return [light(behind(document.body)), ratios];
}"""


def test_all_text_has_contrast_in_both_schemes_and_fits_a_phone(show):
    for parts in (hang(mismatch()), hang(deadlock()), slowdown(), (None, None, record_of(2, 9))):
        tab = show(*parts)
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            ground, ratios = tab.evaluate(CONTRASTS)
            assert (ground > 0.5) == (scheme == "light")
            assert min(ratios)[0] >= 4.5, (scheme, min(ratios))
        tab.set_viewport_size({"width": 360, "height": 640})
        assert not tab.evaluate(SPILLS)


def test_roles_differ_without_colour(show):
    incident, found, record = hang(stuck_job(8, 0))
    incident.waiting, found.ranks[3].beat.dead = [1], True
    found = msgspec.structs.replace(found, unanswered=[2])
    shapes = show(incident, found, record).eval_on_selector_all(
        "#ranks .legend .chip",
        """chips => chips.map(chip => [
            getComputedStyle(chip, '::before').content, getComputedStyle(chip).borderRadius
        ].join())""",
    )
    assert len(shapes) == len(set(shapes)) == 5


def test_a_cycle_is_a_ring_with_the_others_behind_it(show):
    tab = show(*hang(deadlock()))
    labels = tab.locator(".ring .arrow").all_inner_texts()
    ring = [int(re.match(r"rank (\d) waits in barrier #1", label)[1]) for label in labels]
    assert ring in ([0, 1, 2], [1, 2, 0], [2, 0, 1])
    assert re.search(r"the cycle.*rank 3 waits in barrier", tab.inner_text(".graph"), re.S)


def test_16384_ranks(show, tmp_path):
    tab = show(*hang(stuck_job(16384, 9001)))
    assert (tmp_path / "report.html").stat().st_size < LIMIT
    assert tab.locator(".marks rect").count() == 2048
    assert tab.locator(".marks .suspect").text_content() == "gpu-1125: ranks 9000-9007"
    assert tab.evaluate("document.body.scrollHeight") < 6000


def test_the_history_has_a_timeline_and_a_chart_of_the_nodes(show):
    runs, [bad] = histories.Cluster(nodes=16, jobs=300, bad_rate=0.25).history(1, bad=1)
    overview = summarise(runs)
    tab = show(overview, render=history.render)
    assert tab.inner_text(".paste") == f"--exclude={bad}" and not tab.evaluate(SPILLS)
    height = "rects => rects.reduce((sum, one) => sum + one.getBBox().height, 0)"
    hung, finished = (
        tab.eval_on_selector_all(f"#timeline .plot rect.{outcome}", height)
        for outcome in ("hung", "finished")
    )
    expected = overview.outcomes["hung"] / overview.outcomes["finished"]
    assert hung / finished == pytest.approx(expected, rel=0.01)
    suspect, *others = (bar.bounding_box() for bar in tab.locator("#nodes .plot rect").all())
    shares = [node.blamed / overview.nodes[0].blamed for node in overview.nodes[1:] if node.blamed]
    assert [bar["width"] / suspect["width"] for bar in others] == pytest.approx(shares, abs=0.01)
    assert tab.locator("#nodes .plot rect.hung").count() == 1


def test_hostile_text_stays_text_in_the_history(show):
    def overview(text):
        fault = histories.fault(places=[Place(text, 1, text)], bad_nodes=[text])
        return summarise([histories.run(text, id="1", script=text, faults=[fault])])

    hostile = HOSTILE.removesuffix("\ud800")  # A record is UTF-8, which has no such character.
    tags = show(overview("plain"), render=history.render).evaluate(TAGS)
    tab = show(overview(hostile), render=history.render)
    tab.evaluate(OPEN_ALL)
    assert tab.evaluate(TAGS) == tags and not tab.evaluate(SPILLS)
    for section in ("nodes", "places", "jobs"):
        assert words.plain(hostile) in tab.inner_text(f"#{section}")
