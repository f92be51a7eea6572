"""The page of `jobctl report`, as Chromium shows it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from project import REPOSITORY

import jobctl

MARKUP = "<img src=x onerror=alert(1)></title>$\\x$ {{7*7}} 模型"
TRAINS = """
    import os, sys, jobctl
    job = jobctl.join()
    for step in range(job.step + 1, 9):
        job.should_save(step, loss=float(sys.argv[1]) / step, max_steps=8)
        if step == 4:
            with job.checkpoint(step):
                pass
        if step == 6 and sys.argv[1:] == ["0.5"] and not job.resume_from:
            raise RuntimeError("NCCL error: connection reset")
"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            pytest.skip("chromium is missing, and installing it needs root on Debian")
        install = "apt-get update -q && apt-get install -yq --no-install-recommends chromium fonts-dejavu-core"
        subprocess.run(install, shell=True, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
    isolating = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=isolating)


@pytest.fixture
def report(browser, project):
    """Opens a report. It must ask for nothing but itself, and the browser must have no complaint."""
    with browser.new_context(offline=True) as context:

        def open_page(run=None):
            page = context.new_page()
            requests = []
            complaints = []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            address = project.write("page.html", jobctl.html_report(run).html).as_uri()
            page.goto(address)
            assert (requests, complaints) == ([address], [])
            return page

        yield open_page


@pytest.fixture
def stored(project):
    shutil.copytree(REPOSITORY / "tests/core/store/format-1", project.home / "runs")
    return next((project.home / "runs").iterdir())


def rows(page, section):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{section} tr").all()[1:]]


def labels(page, section):
    return page.locator(f"#{section} svg text").all_text_contents()


def test_a_run_of_format_1_has_curves_a_timeline_its_hours_and_its_command(report, stored):
    page = report()
    assert page.locator("h1").inner_text() == "exp completed"
    captions = [text.strip() for text in page.locator("figcaption").all_inner_texts()]
    assert captions[:4] == ["Training loss", "loss evaluation", "perplexity evaluation", "grad_norm training"]
    assert all(chart.bounding_box()["height"] > 80 for chart in page.locator("figure svg").all())
    assert rows(page, "evaluations")[1] == ["12", "8", "completed", "3.849", "46.95", "best"]
    assert {"attempt 1", "evaluation 6", "evaluation 12"} <= set(labels(page, "timeline"))
    assert sum(float(row[1]) for row in rows(page, "hours")) == pytest.approx((2 * 17 + 8 + 6) / 3600, abs=2e-4)
    assert page.locator("#repeat pre").first.inner_text() == f"jobctl rerun {stored.name}"
    assert "jobctl submit exp.yaml deepspeed=zero3" in page.locator("#repeat").inner_text()


def test_the_command_writes_a_file_named_after_the_run_or_where_it_is_told(project, stored):
    written = project.json("report")
    assert written == {"id": stored.name, "path": str(project.dir / f"report-{stored.name}.html")}
    assert Path(written["path"]).read_text().startswith("<!doctype html>")
    assert project.cli("report", "-o", "-").stdout.startswith("<!doctype html>")
    assert "is a directory" in project.cli("report", "-o", ".", code=2).stderr


@pytest.mark.full
def test_the_page_fits_a_phone_and_its_charts_follow_a_dark_theme(report, stored):
    page = report()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.emulate_media(color_scheme="dark")
    fills = page.eval_on_selector_all("svg text", "all => all.map(each => getComputedStyle(each).fill)")
    assert set(fills) == {page.evaluate("getComputedStyle(document.body).color")}


def test_a_sweep_is_ranked_and_its_users_words_stay_text(report, project):
    project.script(TRAINS, "resources: {gpus: 1}\nsweep: {grid: {args: [[3], [1], [2]]}}")
    runs = jobctl.submit("exp.yaml", [f"name={MARKUP}"], local=True)
    jobctl.wait_all(runs.group.id, timeout_s=120)
    for run, score in zip(runs, (3000, 1, 2), strict=True):
        Path(run.dir, "launches/1/ranking.json").write_text(json.dumps({"best": MARKUP, "higher_is_better": False}))
        Path(run.dir, "evals/4").mkdir(parents=True)
        Path(run.dir, "evals/4/result.json").write_text(
            json.dumps({"metrics": {MARKUP: score}, "job_id": "1", "at": 0})
        )
    page = report(runs.group.id)
    assert [(row[1], row[3]) for row in rows(page, "ranking")] == [
        (runs[1].id, "1"),
        (runs[2].id, "2"),
        (runs[0].id, "3000"),
    ]
    assert page.locator("#curves figure.wide path[clip-path][style*='stroke-width: 1.6']").count() == 3
    assert (page.title(), page.locator("h1").inner_text()) == (f"{MARKUP} · jobctl report", MARKUP)
    assert page.locator("figcaption").last.inner_text() == f"{MARKUP} evaluation"
    assert {"log scale", "1000"} <= set(labels(page, "curves"))
    assert page.locator("img, script").count() == 0


@pytest.mark.full
def test_a_pipeline_shows_each_stage_and_its_restart(report, project):
    project.script(TRAINS, "resources: {gpus: 1}\nstages: {first: {args: [0.5]}, second: {args: [2]}}")
    group = jobctl.submit("exp.yaml", local=True).group
    jobctl.wait_all(group.id, timeout_s=120)
    page = report(group.id)
    assert [(row[0], row[2]) for row in rows(page, "stages")] == [("first", "completed"), ("second", "completed")]
    assert page.locator("#curves h3").all_inner_texts() == ["first", "second"]
    assert ["after a restart" in text for text in page.locator("figcaption").all_inner_texts()] == [True, False]
    assert "failed" in page.locator("#timeline .legend").inner_text()
    assert "redone work" in [row[0] for row in rows(page, "hours")]


def test_a_run_that_never_started_still_has_a_page(report, stored):
    for name in ("attempts", "evals", "checkpoints", "jobs", "model"):
        shutil.rmtree(stored / name)
    (stored / "launches/1/outcome.json").unlink()
    assert "No loss or score has been reported." in report().locator("#curves").inner_text()
