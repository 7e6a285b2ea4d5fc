import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from covey.report.compare import write_report
from covey.report.page import LiveReport
from tests.report.runs import group, healthy, with_evaluations, write_run
from tests.report.test_thumbnails import run_with, tampered, with_pictures
from tests.vision import picture

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<script>window.ran=1</script><img src="x.png" onerror="window.ran=1"><b>&amp; %{y} $x$</b>'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, and afterwards checks that it fetched nothing, raised nothing and ran nothing from its data."""
    page = browser.new_page(offline=True)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def visit(path, width=1400):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    assert (requests, errors, page.evaluate("window.ran")) == ([page.url], [], None)
    page.close()


def report(run):
    LiveReport(run).refresh(force=True)
    return run / "report.html"


@pytest.mark.parametrize(("width", "columns"), [(1400, 3), (360, 1)])
def test_findings_charts_and_groups_fit_the_window(visit, tmp_path, width, columns):
    lines = with_evaluations(healthy(), [0.4, 0.7, 0.6, 0.5, 0.45])
    groups = [group(step, texts=[f"step {step}", "long" * 200]) for step in range(1, 101)]
    page = visit(report(write_run(tmp_path / "run", lines, groups)), width)
    expect(page.locator("#findings .current")).to_contain_text("held-out reward fell from 0.7")
    assert set(page.locator("#charts h3").all_inner_texts()) >= {
        *("Reward", "Reward per function", "KL", "Entropy", "Completion length"),
        *("Ratio", "Clipping", "Value loss", "Time by stage"),
    }
    plots = page.locator(".plot").all()
    assert all(plot.locator("path.js-line").count() for plot in plots)
    assert len({plot.bounding_box()["x"] for plot in plots}) == columns
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".completion.down pre").all_inner_texts() == ["step 1", "step 100"]
    page.get_by_label("Early group").select_option(index=1)
    assert page.locator(".completion.down pre").all_inner_texts() == ["step 2", "step 100"]


def test_markup_stays_text_everywhere(visit, tmp_path):
    lines = [{"step": s, f"rewards/{MARKUP}/mean": 1, f"rewards/{MARKUP}/std": 0} for s in range(1, 20)]
    lines = [line | {"rewards/other/mean": 0} for line in lines]  # a lone series has no name in its tooltip
    run = write_run(tmp_path / "run", lines, [group(1, MARKUP, [MARKUP])], model=MARKUP, run_name=MARKUP)
    page = visit(report(run))
    for selector in ("h1", ".prompt", ".completion pre", ".legend button"):
        assert page.locator(selector).first.text_content() == MARKUP
    assert MARKUP in page.locator("#findings h3").text_content()
    page.locator(".plot").hover()
    expect(page.locator(".hoverlayer")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_turns_failures_and_own_prompts_are_shown_as_text(visit, tmp_path):
    logged = group(1)
    turns = [{"role": "assistant", "text": MARKUP, "reward": 2}, {"role": MARKUP, "text": "go on", "reward": None}]
    logged["completions"][0] |= {"reward": None, "advantage": None, "failure": MARKUP}
    logged["completions"][1] |= {"turns": turns, "prompt": MARKUP}
    page = visit(report(write_run(tmp_path / "run", healthy(), [logged])))
    played, failed = page.locator(".completion").all()[:2]
    assert played.locator("pre").all_text_contents() == [MARKUP, MARKUP, "go on"]
    assert played.locator(".turn p").all_text_contents() == ["assistant · reward 2", MARKUP]
    assert failed.locator(".dim").text_content() == "failed" and failed.locator(".failure").text_content() == MARKUP
    assert page.locator("img").count() == 0


def sizes_of(images):
    return images.evaluate_all("all => all.map(image => [image.naturalWidth, image.naturalHeight])")


def test_pictures_are_small_and_the_same_one_is_shown_early_and_late(visit, tmp_path):
    wide, tall, reply = picture(0, 800, 400), picture(1, 400, 800), picture(2)
    groups = [with_pictures(step, image, reply) for step, image in ((1, wide), (9, tall), (9, wide))]
    page = visit(report(run_with(tmp_path / "run", *groups)), width=360)
    for column in page.locator("#groups .card").all():
        assert sizes_of(column.locator("img")) == [[192, 96], [32, 24], [192, 96]]
        assert sizes_of(column.locator(".reply img")) == [[32, 24], [192, 96]]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_tampered_folder_loads_nothing(visit, tmp_path):
    page = visit(report(tampered(tmp_path / "run")))
    assert sizes_of(page.locator("#groups .card").last.locator("img")) == [[32, 24]]


def test_a_comparison_draws_bands_that_the_legend_hides(visit, tmp_path):
    runs = [write_run(tmp_path / f"{b}-{s}", healthy(seed=s), beta=b, seed=s) for b in (0, 1) for s in (0, 1)]
    write_report(runs, tmp_path / "page.html", metrics=["reward"])
    page = visit(tmp_path / "page.html")
    assert page.locator(".legend button").all_inner_texts() == ["beta=0 (2 runs)", "beta=1 (2 runs)"]
    expect(page.locator("path.js-fill")).to_have_count(2)
    page.locator(".legend button").first.click()
    expect(page.locator("path.js-fill")).to_have_count(1)
