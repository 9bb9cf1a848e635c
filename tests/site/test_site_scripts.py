"""A lesson's scripts, as its page shows them and as a reader takes them away."""

import ast
import io
import re
import zipfile

import pytest

from everyrank import examples
from everyrank._base.lessons import ROOT, all_lessons

pytestmark = pytest.mark.site

PAGES = {name: f"lessons/{lesson.part}/{name}.html" for name, lesson in all_lessons().items()}
SCROLLING = """blocks => blocks
  .filter((block) => block.scrollWidth > block.clientWidth)
  .map((block) => block.textContent.split("\\n").sort((a, b) => b.length - a.length)[0])"""
UNFOLD = "document.querySelectorAll('article details').forEach(d => d.open = true)"


def fetch(tab, link):
    return tab.request.get(link.evaluate("link => link.href")).body()


def unzip(tab, link):
    with zipfile.ZipFile(io.BytesIO(fetch(tab, link))) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def test_every_call_is_drawn_as_a_file_or_a_terminal(new_tab):
    tab, drawn, wanted = new_tab(), {}, {}
    for name, lesson in all_lessons().items():
        tab.goto(PAGES[name])
        files = tab.locator(".shown-source .shown-title").all_inner_texts()
        commands = tab.locator(".terminal").count()
        drawn[name] = sum(title != "accelerator.py" for title in files), commands
        tree = ast.parse(lesson.read())
        calls = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
        wanted[name] = calls.count("examples.show"), calls.count("examples.show_run")
    assert drawn == wanted


def test_every_download_is_complete_and_its_docstring_names_its_files(new_tab):
    tab, faults, seen = new_tab(), [], set()
    ours = {path.name for path in ROOT.glob("examples/**/*.py")} | {"accelerator.py"}
    for page in PAGES.values():
        tab.goto(page)
        for line in tab.locator(".shown-downloads").all():
            links = {link.inner_text(): link for link in line.locator("a").all()}
            zips = [unzip(tab, links.pop(name)) for name in list(links) if name.endswith(".zip")]
            files = {name: fetch(tab, link) for name, link in links.items()}
            assert zips == [files] * (len(files) > 1)
            seen |= files.keys()
            for name in (name for name in files if name.endswith(".py")):
                text = files[name].decode()
                imported = {f"{x}.py" for x in re.findall(r"(?m)^ *(?:from|import) (\w+)", text)}
                faults += [f"{name} comes without {x}" for x in imported & ours - files.keys()]
                if "examples/" in (ast.get_docstring(ast.parse(text)) or ""):
                    faults.append(f"{name} names a folder that the reader doesn't have")
    assert {"ddp.py", "fsdp.py", "model.py", "accelerator.py"} <= seen
    assert sorted(set(faults)) == []


def test_a_zip_runs_in_an_empty_folder_by_the_printed_command(new_tab, tmp_path):
    (tab := new_tab()).goto(PAGES["ddp_basics"])
    files = unzip(tab, tab.get_by_role("link", name="ddp.zip"))
    assert files.keys() == {"ddp.py", "common.py", "data.py", "model.py", "accelerator.py"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    terminal = tab.locator(".terminal", has_text=" ddp.py").first
    command, printed = terminal.locator("pre").all_text_contents()
    output = examples.run(f"EVERYRANK_DEVICE=cpu {command.removeprefix('$ ')}", tmp_path)
    assert examples.losses(output) == pytest.approx(examples.losses(printed), abs=2e-4)


def test_a_difference_is_marked_and_comes_with_the_whole_file(new_tab):
    (tab := new_tab()).goto(PAGES["fsdp"])
    block = tab.locator(".shown-source", has=tab.locator(".difference")).first
    assert block.locator(".shown-title").inner_text() == "fsdp.py, as it differs from ddp.py"
    assert "fully_shard" in "".join(block.locator("ins").all_inner_texts())
    assert "DistributedDataParallel" in "".join(block.locator("del").all_inner_texts())
    block.locator("summary").click()
    whole = block.locator("details pre")
    assert whole.text_content() == examples.path("ladder/fsdp.py").read_text(encoding="utf-8")
    assert whole.locator(".kn").first.inner_text() in ("import", "from")
    assert "examples.show" not in tab.inner_text("article")


def test_the_copy_button_takes_a_command_without_its_prompt(new_tab):
    tab = new_tab(permissions=["clipboard-read", "clipboard-write"])
    tab.goto(PAGES["ddp_basics"])
    tab.locator(".terminal", has_text=" ddp.py").first.locator(".copybtn").click()
    copied = tab.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == "torchrun --standalone --nproc-per-node 2 ddp.py"


def test_no_script_scrolls_sideways_on_a_laptop(new_tab):
    # Headless Chromium draws no scroll bar. Elsewhere one may take 17 of the 1280 pixels.
    tab, too_wide = new_tab(1280 - 17), []
    for page in PAGES.values():
        tab.goto(page)
        tab.evaluate(UNFOLD)
        too_wide += tab.locator(".shown-source pre, .highlight-console pre").evaluate_all(SCROLLING)
    assert too_wide == []


def test_on_a4_no_line_is_cut_off(new_tab):
    tab, cut = new_tab(round((210 - 2 * 20) / 25.4 * 96)), []  # With margins of 20 mm
    tab.emulate_media(media="print")
    for page in [*PAGES.values(), "parallelism.html", "troubleshooting.html"]:
        tab.goto(page)
        tab.evaluate(UNFOLD)
        blocks = tab.locator("article :is(pre, .highlight, .pst-scrollable-table-container)")
        cut += blocks.evaluate_all(SCROLLING)
    assert cut == []


def test_the_page_on_parallelism_offers_each_rung_with_its_imports(new_tab):
    (tab := new_tab()).goto("parallelism.html")
    links = {link.inner_text(): link for link in tab.locator("table a[download]").all()}
    rungs = "ddp fsdp tensor_parallel pipeline_parallel context_parallel together"
    assert links.keys() >= {f"{rung}.py" for rung in rungs.split()}
    for name, link in links.items():
        assert unzip(tab, link).keys() >= {name, "model.py", "accelerator.py"}
