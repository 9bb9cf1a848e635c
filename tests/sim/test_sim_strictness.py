"""The simulator catches the mistakes that it is there for, and queues and draws as a GPU does."""

import json
import re
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "programs" / "on_two_devices.py"


@pytest.fixture(scope="module")
def results(suite_on_sim):
    return suite_on_sim(PROGRAM, SIM_DEVICES="2")


@pytest.mark.parametrize("name", re.findall(r"(?m)^def (test_\w+)", PROGRAM.read_text()))
def test_on_two_devices(results, name):
    cases = {case: result for case, result in results.items() if case.split("[")[0] == name}
    assert cases, results
    for case, (outcome, text) in cases.items():
        assert outcome == "passed", f"{case}\n{text}"


MASKS = """
import json, os, torch

def forked(first, *masks):
    if os.fork() == 0:
        os.environ["SIM_VISIBLE_DEVICES"] = masks[0]
        first()
        os.environ["SIM_VISIBLE_DEVICES"] = masks[-1]
        try:
            seen = [torch.sim.device_count(), torch.sim.is_available()]
            torch.ones(1, device="sim")
        except RuntimeError as error:
            seen.append(str(error).splitlines()[0])
        print(json.dumps(seen), flush=True)
        os._exit(0)
    os.wait()

torch.manual_seed(0)
forked(int, "")
forked(int, "-1")
forked(int, "5,2,9,1")
forked(torch.sim.device_count, "0", "")
forked(torch.sim.is_available, "3", "")
forked(torch.sim.current_device, "4,6", "")
torch.sim.current_device()
forked(int, "0")
"""


def test_the_mask_holds_from_the_first_question_to_the_runtime(on_sim, tmp_path):
    done = on_sim("-c", MASKS, SIM_LOG=tmp_path / "log")
    hidden = [0, False, "No sim devices are available"]
    forked = [1, True, "Cannot re-initialize sim in forked subprocess"]
    expected = [hidden, hidden, [2, True], hidden, [0, True], [2, True], forked]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr
    opened = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [event["device"] for event in opened] == [5, 3, 4]
