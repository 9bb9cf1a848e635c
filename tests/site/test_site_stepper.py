"""The stepper, by mouse, by keyboard and without JavaScript."""

import itertools
import json

import pytest

pytestmark = pytest.mark.site

MIDDLE = """bar => {
  bar.scrollIntoView({block: "center", inline: "center", behavior: "instant"});
  const box = bar.getBoundingClientRect();
  return [box.x + box.width / 2, box.y + box.height / 2];
}"""


@pytest.fixture
def ring(new_tab):
    tab = new_tab()
    tab.goto("step_through.html")
    return tab.locator("#run-ring")


def said(stepper):
    return stepper.get_by_role("status").inner_text()


def cells(stepper):
    return stepper.locator("th ~ td").all_inner_texts()


def test_by_mouse(ring):
    assert not ring.locator("img").is_visible()
    start = cells(ring)
    assert start[::4] == ["0001", "0010", "0100", "1000"]
    ring.get_by_role("button", name="Next").click()
    assert said(ring).startswith("Step 1 of 24: rank ")
    assert sum(old != new for old, new in zip(start, cells(ring), strict=True)) == 1
    ring.get_by_role("button", name="Back").click()
    assert cells(ring) == start
    ring.locator(".stepper-lane").nth(2).get_by_text("send").first.click()
    assert ": rank 2 sent" in said(ring)
    ring.get_by_role("slider").fill("24")
    assert set(cells(ring)) == {"1111"}


@pytest.mark.parametrize("name", ["ring", "ddp", "fsdp", "gpipe", "1f1b"])
def test_a_click_in_the_middle_of_any_bar_selects_its_step(new_tab, name):
    tab = new_tab()
    tab.goto("step_through.html")
    stepper = tab.locator(f"#run-{name}")
    steps = json.loads(stepper.get_attribute("data-run"))["steps"]
    for rank, lane in enumerate(stepper.locator(".stepper-lane").all()):
        own = [
            (bar["label"], f"Step {number} of {len(steps)}: rank {rank} {step['text']}.")
            for number, step in enumerate(steps, 1)
            for bar in step["bars"]
            if step["rank"] == rank
        ]
        bars = lane.locator("div")
        assert own and bars.all_inner_texts() == [label for label, _ in own]
        for bar, (_, caption) in zip(bars.all(), own, strict=True):
            middle = bar.evaluate(MIDDLE)
            tab.mouse.click(*middle)
            assert said(stepper) == caption


@pytest.mark.parametrize("width", [360, 1280])
def test_no_bar_covers_another_and_every_label_fits(new_tab, width):
    tab = new_tab(width=width)
    tab.goto("step_through.html")
    for chart in tab.locator(".stepper-chart").all():
        boxes = chart.locator(".stepper-lane > div").evaluate_all(
            "bars => bars.map(bar => bar.getBoundingClientRect().toJSON())"
        )
        for a, b in itertools.combinations(boxes, 2):
            beside = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    labelled = tab.locator(".stepper-lane > div, .stepper th ~ td")
    assert labelled.count() > 300
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
    assert labelled.evaluate_all(cut) == []
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_on_a_phone_the_chart_follows_the_step(new_tab):
    tab = new_tab(width=360)
    tab.goto("step_through.html")
    stepper = tab.locator("#run-gpipe")
    stepper.get_by_role("group").focus()
    tab.keyboard.press("End")
    bar, chart = (stepper.locator(part).bounding_box() for part in (".current", ".stepper-chart"))
    assert chart["x"] < bar["x"] <= chart["x"] + chart["width"] - bar["width"] + 1


def test_by_keyboard_one_rank_at_a_time(ring):
    ring.get_by_role("group").focus()
    press = ring.page.keyboard.press
    press("ArrowDown")
    press("ArrowDown")
    for turn in range(6):
        press("ArrowRight")
        assert f"rank 1 sent chunk {-turn % 4} to rank 2" in said(ring)
    assert cells(ring)[4:8] == ["1111"] * 4
    press("ArrowLeft")
    assert cells(ring)[4:8].count("1111") == 3
    press("End")
    press("ArrowRight")
    assert said(ring).startswith("Step 24 of 24")
    press("Home")
    assert said(ring).startswith("Before the first")


def test_it_works_in_a_page_opened_as_a_file(new_tab, site):
    tab = new_tab()
    tab.goto((site / "step_through.html").as_uri())
    assert tab.locator(".stepper-panel").count() == tab.locator(".stepper").count() == 5


def test_without_javascript_each_run_is_a_figure(new_tab):
    tab = new_tab(java_script_enabled=False)
    tab.goto("step_through.html")
    images = tab.locator(".stepper img").all()
    assert len(images) == 5
    for image in images:
        assert image.bounding_box()["height"] > 100 and image.get_attribute("alt")
