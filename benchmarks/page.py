"""The report page of a large simulated job: its size, and the time to render and to open it.

Usage: python benchmarks/page.py [--ranks N] [--runs N]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

import pages

from hangwatch.report import page

MAX_BYTES, MAX_LOAD_S = 5_000_000, 2.0
# The second frame begins only when the first has been painted.
PAINTED = """new Promise(done =>
    requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now() / 1000))))"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print(f"{options.ranks} ranks, median of {options.runs} runs")
    print(f"{'stacks':12}{'kB':>7}{'render s':>10}{'of it CPU':>11}{'open s':>8}{'of it CPU':>11}")
    within = True
    with tempfile.TemporaryDirectory() as folder, pages.chromium() as browser:
        path = Path(folder) / "report.html"
        for scattered in (False, True):
            snapshot = pages.stuck_job(options.ranks, options.ranks // 2 + 1, scattered)
            parts = pages.incident_of(snapshot), snapshot, pages.record_of(options.ranks, 51_200)
            runs = []
            for _ in range(options.runs):
                began_s, used_s = time.perf_counter(), time.process_time()
                size = path.write_bytes(page.render(*parts))
                times = time.perf_counter() - began_s, time.process_time() - used_s
                tab = browser.new_page()
                tools = tab.context.new_cdp_session(tab)
                tools.send("Performance.enable")
                tab.goto(path.as_uri())
                painted_s = tab.evaluate(PAINTED)
                metrics = tools.send("Performance.getMetrics")["metrics"]
                [spent_s] = (one["value"] for one in metrics if one["name"] == "ProcessTime")
                runs.append((*times, painted_s, spent_s))
                tab.close()
            render_s, cpu_s, load_s, tab_s = map(statistics.median, zip(*runs, strict=True))
            name = "all unlike" if scattered else "three kinds"
            rendered = f"{size / 1000:7.0f}{render_s:10.2f}{cpu_s:11.2f}"
            print(f"{name:12}{rendered}{load_s:8.2f}{tab_s:11.2f}")
            within = within and size < MAX_BYTES and load_s < MAX_LOAD_S
    sys.exit(not within)


if __name__ == "__main__":
    main()
