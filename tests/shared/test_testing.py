"""The pytest plugin, as another project meets it, and on our own tests."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from everyrank import accelerator, current_device, testing

CONFTEST = """
import dataclasses, pytest

pytest.register_assert_rewrite("helpers")

@dataclasses.dataclass
class Settings:
    width: int

@pytest.fixture
def settings():
    return Settings(3)

def pytest_assertrepr_compare(left):
    if left == "custom":
        return ["the project's own explanation"]
"""

HELPERS = """
def expect_small(n):
    assert n < 1
"""

TESTS = """
import threading, time, unittest
import pytest, torch, torch.distributed as dist
from helpers import expect_small

two = pytest.mark.ranks(2)

@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 3)])
def test_passes(size, device, settings, tmp_path):
    x = torch.ones(settings.width, device=device)
    dist.all_reduce(x)
    assert x.tolist() == [size] * 3
    (tmp_path / str(dist.get_rank())).touch()
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == size
    with pytest.raises(ZeroDivisionError):
        1 / 0

@two
class TestClass:
    def setup_method(self):
        self.size = 2

    def test_method(self):
        assert dist.get_world_size() == self.size

@two
def test_assertion():
    print("printed by", dist.get_rank())
    seen = [0, 7 * dist.get_rank()]
    assert seen == [0, 0]
    dist.barrier()

@two
def test_helper():
    expect_small(dist.get_rank())

@pytest.mark.ranks(1)
def test_custom():
    assert "custom" == "other"

@pytest.mark.ranks(1)
def test_unpicklable_comparison():
    assert [threading.Lock()] == []

@pytest.mark.ranks(1)
def test_did_not_raise():
    with pytest.raises(KeyError):
        pass

@two
def test_hang():
    if dist.get_rank() == 0:
        dist.barrier()

@pytest.mark.ranks(1, timeout=0.5)
def test_timeout():
    time.sleep(600)

@pytest.fixture
def held():
    return {"lock": threading.Lock()}

@two
def test_unpicklable(held):
    pass

@two
def test_skip():
    if dist.get_rank() == 1:
        pytest.skip("not today")

@two
def test_skip_hides_no_failure():
    if dist.get_rank() == 0:
        pytest.skip("not today")
    time.sleep(0.2)
    raise KeyError("late")

@pytest.mark.ranks(1)
def test_xfail():
    pytest.xfail("known")

@pytest.mark.ranks(1)
@pytest.mark.parametrize("error", [KeyError, OSError])
@pytest.mark.xfail(raises=KeyError, reason="expected")
def test_xfail_raises(error):
    raise error("raised")

@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("error")
def test_returns():
    return False

@pytest.mark.min_accelerators(1)
def test_accelerator_only():
    assert False

@pytest.mark.min_backend_version(nccl=(99,))
def test_other_backend(device):
    assert device == torch.device("cpu") and not dist.is_initialized()

@pytest.mark.ranks(1)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_own_device(device):
    assert device == torch.device("cpu")

@two
async def test_async():
    pass

class TestUnit(unittest.TestCase):
    @two
    def test_unittest(self):
        pass
"""

BAD_MARKERS = {
    "ranks": "missing a required argument",
    "ranks(0)": "at least 1, not 0",
    "ranks('2')": "at least 1, not '2'",
    "ranks(True)": "at least 1, not True",
    "ranks(2, 3)": "too many positional arguments",
    "ranks(2, timout=3)": "unexpected keyword argument 'timout'",
    "ranks(2, timeout=-1)": "timeout must be positive",
    "min_accelerators(1.5)": "at least 1, not 1.5",
    "min_backend_version(gloo=(1,))": "takes nccl= alone",
    "min_backend_version(nccl='2.19')": "a tuple of whole numbers",
}


def run_project(folder, files, *options, autoload=False, **variables):
    """Run pytest in a project with no configuration. Return each test's outcome and its text."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    command = ["-m", "pytest", "--strict-markers", "--junitxml=out.xml", "-o", "junit_logging=all"]
    if not autoload:  # Other installed plugins take seconds to load.
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "everyrank.testing"}
    run = subprocess.run(
        [sys.executable, *command, "--color=no", *options],
        cwd=folder,
        env=env | {"EVERYRANK_DEVICE": "cpu"} | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode in (0, 1), run.stdout + run.stderr
    results = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        [verdict] = [c for c in case if not c.tag.startswith("system")] or [None]
        outcome = "passed" if verdict is None else verdict.tag
        if verdict is not None and verdict.get("type") == "pytest.xfail":
            outcome = "xfailed"
        message = "" if verdict is None else verdict.get("message")
        results[case.get("name")] = outcome, "\n".join([message, *case.itertext()])
    return results


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    bad = "".join(
        f"\n@pytest.mark.{marker}\ndef test_bad_{i}(device): pass\n"
        for i, marker in enumerate(BAD_MARKERS)
    )
    files = {"conftest.py": CONFTEST, "helpers.py": HELPERS, "test_theirs.py": TESTS + bad}
    return run_project(tmp_path_factory.mktemp("project"), files)


EXPECTED = {
    "passes[cpu-1]": ["passed"],
    "passes[cpu-3]": ["passed"],
    "passes[accelerator-3]": ["skipped", "EVERYRANK_DEVICE=cpu"],
    "method": ["passed"],
    "assertion": [
        "failure",
        "Rank 1 of 2 raised AssertionError: assert [0, 7] == [0, 0]",
        "assert seen == [0, 0]",
        "At index 1 diff: 7 != 0",
        "printed by 1",
    ],
    "helper": ["failure", "Rank 1 of 2 raised AssertionError: assert 1 < 1"],
    "custom": ["failure", "the project's own explanation"],
    "unpicklable_comparison": ["failure", "Rank 0 of 1 raised AssertionError: assert [<unlocked"],
    "did_not_raise": ["failure", "Rank 0 of 1", "DID NOT RAISE"],
    "hang": ["failure", "Rank 0 waits in barrier", "Rank 1 has returned"],
    "timeout": ["failure", "0.5 s"],
    "unpicklable": ["failure", "Can't send the test's argument held['lock']", "Create it inside"],
    "skip": ["skipped", "not today (on rank 1)", "test_theirs.py"],
    "skip_hides_no_failure": ["failure", "Rank 1 of 2 raised KeyError", "Rank 0 left the test"],
    "xfail": ["xfailed", "known"],
    "xfail_raises[KeyError]": ["xfailed"],
    "xfail_raises[OSError]": ["failure", "Rank 0 of 1 raised OSError"],
    "returns": ["failure", "returned a bool"],
    "accelerator_only": ["skipped", "needs 1 accelerator device(s)"],
    "other_backend[cpu]": ["passed"],
    "own_device[cpu]": ["passed"],
    "own_device[meta]": ["skipped", "needs 1 meta device(s), and this machine has 0"],
    "async": ["error", "asyncio.run()"],
    "unittest": ["error", "no TestCase"],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_in_another_project(project, name):
    (outcome, text), (expected, *phrases) = project[f"test_{name}"], EXPECTED[name]
    assert outcome == expected, text
    for phrase in phrases:
        assert phrase in text


def test_a_failure_shows_none_of_the_plugins_frames(project):
    assert "everyrank" + os.sep not in project["test_assertion"][1]


@pytest.mark.parametrize(("index", "marker"), list(enumerate(BAD_MARKERS)))
def test_a_bad_marker_is_an_error_even_where_the_test_would_skip(project, index, marker):
    for device in ("cpu", "accelerator"):
        outcome, text = project[f"test_bad_{index}[{device}]"]
        assert outcome == "error" and BAD_MARKERS[marker] in text
        assert f"for example, @pytest.mark.{marker.partition('(')[0]}(" in text


def test_it_loads_by_itself_and_leaves_other_tests_alone(tmp_path):
    tests = """
        import sys, pytest

        @pytest.fixture
        def device():
            return "a phone"

        def test_own_fixture(device):
            assert device == "a phone"
            assert "everyrank.testing" in sys.modules and "torch" not in sys.modules
    """
    results = run_project(tmp_path, {"test_plain.py": tests}, "-Werror", autoload=True)
    assert {name: result[0] for name, result in results.items()} == {"test_own_fixture": "passed"}


def test_it_takes_nothing_from_what_pytest_prints(python, tmp_path):
    (test := tmp_path / "test_plain.py").write_text("def test_it():\n    print('mine')\n    1 / 0")
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    runs = python("-m", "pytest", test, each=[alone | {"PYTEST_PLUGINS": testing.__name__}, alone])
    ours, plain = (run.stdout.splitlines()[:-1] for run in runs)  # The last line has the time.
    assert "test session starts" in plain[0]
    assert [line for line in ours if not line.startswith("plugins: everyrank")] == plain


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_module_that_only_pytest_can_import(tmp_path, method):
    tests = "import pytest\n@pytest.mark.ranks(1)\ndef test_it(n=3):\n    assert n == 4"
    files = {"some-tests/test_it.py": tests}
    results = run_project(tmp_path, files, "--import-mode=importlib", EVERYRANK_START_METHOD=method)
    assert "Rank 0 of 1 raised AssertionError: assert 3 == 4" in results["test_it"][1]


@pytest.mark.ranks(2)
def test_each_rank_gets_its_own_device(device):
    assert device == current_device()
    assert dist.get_backend() == dist.get_default_backend_for_device(device)


def test_a_missing_accelerator_that_was_asked_for_is_no_skip(request, monkeypatch):
    monkeypatch.setenv("EVERYRANK_DEVICE", "xpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    asking = SimpleNamespace(param="accelerator", node=request.node)
    with pytest.raises((RuntimeError, pytest.skip.Exception)) as raised:
        testing.device.__wrapped__(asking)
    assert raised.type is RuntimeError and "EVERYRANK_DEVICE=xpu was asked for" in str(raised.value)


def item_with(*markers):
    return SimpleNamespace(get_closest_marker={m.name: m.mark for m in markers}.get)


def test_ranks_refuses_to_run_inside_a_job(request, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(request.node, "own_markers", [pytest.mark.ranks(2).mark])
    with pytest.raises(pytest.fail.Exception, match="Run pytest without torchrun"):
        testing.pytest_runtest_setup(request.node)
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("oldest", "reason"), [((2, 9, 1), None), ((2, 10), "needs nccl 2.10, and found 2.9.1")]
)
def test_an_older_nccl_is_a_skip(monkeypatch, oldest, reason):
    """The other skips are tested on the simulator, whose backend isn't NCCL."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 9, 1, "suffix"))
    monkeypatch.setattr(accelerator, "collective_backend", lambda _: "nccl")
    found = None
    try:
        testing._skip_unless_capable(
            item_with(pytest.mark.min_backend_version(nccl=oldest)), "cuda"
        )
    except pytest.skip.Exception as skipped:
        found = str(skipped)
    assert found == reason
