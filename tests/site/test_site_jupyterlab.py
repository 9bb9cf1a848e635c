"""A reader's first minute in JupyterLab, with its default settings, in a copy of the course."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from everyrank._cli import main

pytestmark = pytest.mark.site

PATIENCE = 60_000  # Milliseconds, on a busy machine.


@pytest.fixture
def lab(tmp_path):
    """The address at which `jupyter lab DIR/welcome.ipynb` would open a browser."""
    assert main(["copy", str(tmp_path / "course")]) == 0
    folders = ("JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME")
    env = os.environ | {f"{name}_DIR": str(tmp_path / name) for name in folders}
    command = [sys.executable, "-m", "jupyterlab", "course/welcome.ipynb", "--no-browser"]
    command += ["--allow-root", "--ip=127.0.0.1", "--port=0"]
    # Or the server would look for news, updates and extensions on the internet.
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        [about] = (json.loads(x.read_text()) for x in tmp_path.glob("*RUNTIME/jpserver-*.json"))
        yield f"{about['url']}lab/tree/welcome.ipynb?token={about['token']}"
    finally:
        server.terminate()
        server.wait(60)


def test_links_open_formatted_pages_at_their_anchors_and_a_first_cell_runs(chromium, lab):
    from playwright.sync_api import expect

    with chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        tab = context.new_page()
        tab.set_default_timeout(PATIENCE)
        tab.goto(lab)
        shown = tab.locator("#jp-main-dock-panel")

        def follow(link, heading):
            # JupyterLab gives a link its address only after it has shown it.
            shown.locator(f'a[href*="/files/"]:text-is("{link}"):visible').first.click()
            expect(shown.get_by_role("heading", name=heading).first).to_be_visible(timeout=PATIENCE)

        follow("Which parallelism do I need?", "Which parallelism do I need?")
        expect(shown.locator("table:visible").first).to_be_visible()
        shown.get_by_role("tab", name="welcome.ipynb").click()
        follow("Launching ranks", "Launching ranks")
        shown.locator('a[href*="/files/"][href$="#device-policy"]:visible').first.click()
        expect(shown.get_by_role("heading", name=re.compile("^Which device"))).to_be_in_viewport(
            timeout=PATIENCE
        )
        shown.get_by_role("tab", name="welcome.ipynb").click()
        follow("Devices and ranks", "Devices and ranks")

        cell = shown.locator(".jp-CodeCell:visible").first
        expect(cell).to_contain_text("This cell only checks")
        expect(shown.locator(".jp-Toolbar-kernelName:visible")).to_contain_text(
            "ipykernel", timeout=PATIENCE
        )
        expect(tab.locator("#jp-main-statusbar")).to_contain_text("| Idle", timeout=PATIENCE)
        cell.locator(".cm-content").click()
        tab.keyboard.press("Control+End")
        tab.keyboard.insert_text("\neveryrank.__name__.upper()")
        tab.keyboard.press("Control+Enter")
        expect(cell.locator(".jp-OutputArea")).to_contain_text("EVERYRANK", timeout=PATIENCE)
