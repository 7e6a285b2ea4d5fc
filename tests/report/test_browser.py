import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import TrainerCallback

from covey.report.compare import write_report
from covey.report.page import LiveReport
from tests import tiny
from tests.endpoint.playing import CALLS, TOOLS, agent_trainer, ask, calling, user
from tests.report.runs import append, group, healthy, refreshed, with_evaluations, write_run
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
    page.clock.install()
    opened, requests, errors = set(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def visit(path, width=1400):
        page.set_viewport_size({"width": width, "height": 900})
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        return once_drawn(page)

    yield visit
    assert ({url.partition("#")[0] for url in requests}, errors, page.evaluate("window.ran")) == (opened, [], None)
    page.close()


def once_drawn(page):
    page.wait_for_selector("body[data-drawn]")
    return page


@pytest.mark.parametrize(("width", "columns"), [(1400, 3), (360, 1)])
def test_findings_charts_and_groups_fit_the_window(visit, tmp_path, width, columns):
    lines = with_evaluations(healthy(), [0.4, 0.7, 0.6, 0.5, 0.45])
    groups = [group(step, texts=[f"step {step}", "long" * 200]) for step in range(1, 101)]
    page = visit(refreshed(write_run(tmp_path / "run", lines, groups)), width)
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
    page = visit(refreshed(run))
    for selector in ("h1", ".prompt", ".completion pre", ".legend button"):
        assert page.locator(selector).first.text_content() == MARKUP
    assert MARKUP in page.locator("#findings h3").text_content()
    page.locator(".plot").hover()
    expect(page.locator(".hoverlayer")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_turns_failures_and_own_prompts_are_shown_as_text(visit, tmp_path):
    logged = group(1)
    turns = [{"role": "assistant", "text": MARKUP, "reward": 2}, {"role": MARKUP, "text": "go on", "reward": None}]
    turns[0] |= {"reasoning": MARKUP, "calls": [MARKUP]}
    logged["completions"][0] |= {"reward": None, "advantage": None, "failure": MARKUP}
    logged["completions"][1] |= {"turns": turns, "prompt": MARKUP}
    page = visit(refreshed(write_run(tmp_path / "run", healthy(), [logged])))
    played, failed = page.locator(".completion").all()[:2]
    assert played.locator("pre").all_text_contents() == [*[MARKUP] * 4, "go on"]
    assert played.locator(".turn p").all_text_contents() == [
        *("1. reasoning", "1. assistant · reward 2", "1. tool call"),
        f"2. {MARKUP}",
    ]
    assert failed.locator(".dim").text_content() == "failed" and failed.locator("pre.failure").text_content() == MARKUP
    assert page.locator("img").count() == 0


def sizes_of(images):
    return images.evaluate_all("all => all.map(image => [image.naturalWidth, image.naturalHeight])")


def test_pictures_are_small_and_the_same_one_is_shown_early_and_late(visit, tmp_path):
    wide, tall, reply = picture(0, 800, 400), picture(1, 400, 800), picture(2)
    groups = [with_pictures(step, image, reply) for step, image in ((1, wide), (9, tall), (9, wide))]
    page = visit(refreshed(run_with(tmp_path / "run", *groups)), width=360)
    for column in page.locator("#groups .card").all():
        assert sizes_of(column.locator("img")) == [[192, 96], [32, 24], [192, 96]]
        assert sizes_of(column.locator(".reply img")) == [[32, 24], [192, 96]]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_tampered_folder_loads_nothing(visit, tmp_path):
    page = visit(refreshed(tampered(tmp_path / "run")))
    assert sizes_of(page.locator("#groups .card").last.locator("img")) == [[32, 24]]


def test_a_comparison_draws_bands_that_the_legend_hides(visit, tmp_path):
    runs = [write_run(tmp_path / f"{b}-{s}", healthy(seed=s), beta=b, seed=s) for b in (0, 1) for s in (0, 1)]
    write_report(runs, tmp_path / "page.html", metrics=["reward"])
    page = visit(tmp_path / "page.html")
    assert page.locator(".legend button").all_inner_texts() == ["beta=0 (2 runs)", "beta=1 (2 runs)"]
    expect(page.locator("path.js-fill")).to_have_count(2)
    page.locator(".legend button").first.click()
    expect(page.locator("path.js-fill")).to_have_count(1)
    assert page.locator("#results tr").nth(1).locator("td").all_inner_texts()[:2] == ["beta=0", "0, 1"]


def test_an_episode_of_a_real_run_reaches_the_page_with_its_roles(visit, tmp_path):
    def solve(endpoint, prompt, number):
        called = ask(endpoint, prompt, tools=TOOLS).choices[0].message
        reply = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "42"}
        ask(endpoint, [*prompt, called.to_dict(), reply], tools=TOOLS)
        ask(endpoint, [*prompt, user("again")], max_tokens=1)
        return 1

    agent_trainer(solve, **calling("o", CALLS[0]), folder=tmp_path).train()
    episode = visit(tmp_path / "report.html").locator(".completion").first
    call = 'add({"amount": 2})'
    assert [each.split("\n\n") for each in episode.locator(".turn, .branch, .ending").all_inner_texts()] == [
        *(["1. assistant", "o"], ["1. tool call", call], ["2. tool · add", "42"]),
        *(["3. assistant", "o"], ["3. tool call", call]),
        ["Branch 2: goes on from the prompt"],
        *(["4. user", "again"], ["5. assistant", "o"]),
        ["Ended after turn 5. The agent returned."],
    ]


def step_shown(page):
    return page.locator("#figures b").first


def test_a_page_that_is_opened_during_training_catches_up_and_then_rests(visit, tmp_path):
    opened = []

    class Opens(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                opened.append(page := visit(tmp_path / "report.html"))
                expect(step_shown(page)).to_have_text("1")

    tiny.trainer(folder=tmp_path, max_steps=4, callbacks=[Opens()]).train()
    (page,) = opened
    page.clock.fast_forward(600_000)
    expect(step_shown(page)).to_have_text("4")
    assert once_drawn(page).get_by_label("Follow training").count() == 0
    page.evaluate("window.stays = true")
    page.clock.fast_forward(3_600_000)
    assert page.evaluate("window.stays")


def test_a_live_page_waits_while_it_is_paused(visit, tmp_path):
    run = write_run(tmp_path / "run", healthy(3))
    LiveReport(run).refresh()
    page = visit(run / "report.html")
    page.get_by_label("Follow training").uncheck()
    append(run / "metrics.jsonl", healthy(5)[3:])
    LiveReport(run).refresh()
    page.clock.fast_forward(600_000)
    time.sleep(0.5)
    expect(step_shown(page)).to_have_text("3")
    page.get_by_label("Follow training").check()
    page.clock.fast_forward(600_000)
    expect(step_shown(page)).to_have_text("5")


def test_choices_outlast_a_hidden_line_a_reload_and_the_back_button(visit, tmp_path):
    lines = with_evaluations(healthy(), [0.4, 0.5, 0.6, 0.7])
    groups = [group(step, texts=[f"step {step}", ""]) for step in range(1, 9)]
    page = visit(refreshed(write_run(tmp_path / "run", lines, groups)))
    plot = page.locator(".plot").first

    def seen():
        picked = page.get_by_label("Early group").evaluate("select => select.selectedOptions[0].text")
        shown = page.locator(".completion.down pre").first.inner_text()
        return picked[:6], shown, plot.evaluate("plot => [plot.layout.xaxis.range, plot.data.length]")

    page.get_by_label("Early group").select_option(index=2)
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 150, box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 80, steps=4)
    page.mouse.up()
    page.wait_for_url("**/*xaxis*")
    zoom, _ = seen()[2]
    assert 10 < zoom[0] < zoom[1] < 90
    page.get_by_role("button", name="held-out").first.click()
    chosen = ("Step 3", "step 3", [zoom, 1])
    assert seen() == chosen
    page.reload()
    assert once_drawn(page) and seen() == chosen
    visit(refreshed(write_run(tmp_path / "other", healthy(3))))
    page.go_back()
    assert once_drawn(page) and seen() == chosen
    plot.dblclick()
    page.wait_for_url(lambda url: "xaxis" not in url)
    assert seen()[2][0][1] >= 100


def test_on_a_phone_the_completions_are_one_tap_away_and_the_chosen_settings_come_first(visit, tmp_path):
    tiny.trainer(folder=tmp_path, temperature=0.5).train()
    page = visit(tmp_path / "report.html", width=360)
    expect(page.locator(".completion").first).not_to_be_in_viewport()
    page.get_by_role("button", name="Completions", exact=True).click()
    expect(page.locator(".completion").first).to_be_in_viewport()
    page.get_by_role("button", name="Settings", exact=True).click()
    chosen = page.locator("#tables details").first
    expect(chosen.get_by_role("row", name="temperature 0.5 1.0")).to_be_visible()
    assert "top_p" not in chosen.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
