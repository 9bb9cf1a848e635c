"""Ranks see the reader's own modules as the caller does."""

import functools
import importlib
import sqlite3
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch

from everyrank import RankError, Session, launch
from everyrank._launch.own_modules.imported import texts
from everyrank._launch.own_modules.outline import parts
from everyrank._launch.own_modules.per_rank import Tracer


@pytest.fixture(params=["imported after launch", "imported before"])
def order(request, monkeypatch):
    if request.param == "imported before":
        plain = [each for each in sys.meta_path if "own_modules" not in type(each).__module__]
        monkeypatch.setattr(sys, "meta_path", plain)
    return request.param


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a module, given its path without ``.py``. Afterwards, forget all that were imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        (file := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        file.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def module(write):
    return lambda name, source: write(name, source) or importlib.import_module(name)


SETTINGS = """
    import argparse, dataclasses, enum, functools, threading
    import numpy as np, torch

    LR, GONE, UNSET = 0.1, 1, object()
    CHOICE = None
    DEFAULTS = {"lr": 0.1, "inner": {"layers": [1, 2]}, "lock": threading.Lock(), "old": 1}
    SAME = REBOUND = DEFAULTS
    ORDERED = {"a": 1, "b": 2}
    TAGS, ARRAY, WEIGHTS, MANY = {"a"}, np.zeros(2), torch.zeros(2), list(range(1000))
    ARGS = argparse.Namespace(steps=1)

    class Kind(enum.Enum):
        ONE, TWO = 1, 2

    @dataclasses.dataclass(frozen=True)
    class Options:
        width: int = 1
        kind: Kind = Kind.ONE
        lock: object = dataclasses.field(default_factory=threading.Lock)

    OPTIONS, NETWORK = Options(), torch.nn.Linear(1, 1)

    class Net:
        depth = 1

        class Inner:
            depth = 1

        def forward(self):
            return "forward"

        @staticmethod
        def make():
            return "made"

    def loss(scale=1):
        return scale * LR

    def patched():
        return "original"

    def wrapped():
        return LR

    def guarded():
        return torch.is_grad_enabled()

    def counter(count=0):
        def bump():
            nonlocal count
            return (count := count + 1)
        return bump

    bump = counter()

    def look():
        global LR
        seen = {
            "values": (LR, "GONE" in globals(), globals().get("ADDED"), CHOICE is UNSET),
            "dict": ({k: v for k, v in DEFAULTS.items() if k != "lock"}, DEFAULTS["lock"].locked()),
            "aliases": (SAME is DEFAULTS, REBOUND, list(ORDERED)),
            "others": (TAGS, ARRAY.tolist(), WEIGHTS.tolist(), MANY[-1], ARGS.steps),
            "objects": (OPTIONS.width, OPTIONS.kind, OPTIONS.lock.locked(), NETWORK.bias.item()),
            "classes": (Net.depth, Net.Inner.depth, Net().forward(), Net.make()),
            "functions": (loss(), patched(), guarded(), bump()),
        }
        LR = 7
        return seen | {"sees the module": wrapped()}
"""


def test_every_kind_of_setting_reaches_the_ranks(start_method, order, module):
    config = module("config", SETTINGS)
    config.LR, config.ADDED, config.CHOICE = 0.001, "added", config.UNSET
    del config.GONE, config.DEFAULTS["old"]
    config.DEFAULTS.update(lr=0.2, new=1)
    config.DEFAULTS["inner"]["layers"].append(3)
    config.REBOUND, config.ORDERED = {"lr": 0.3}, {"b": 2, "a": 1}
    config.TAGS.add("b")
    config.ARRAY[0] = config.WEIGHTS[0] = config.MANY[-1] = config.ARGS.steps = 5
    vars(config.OPTIONS).update(width=2, kind=config.Kind.TWO)
    torch.nn.init.constant_(config.NETWORK.bias, 3)
    config.Net.depth = config.Net.Inner.depth = 2
    config.Net.forward = lambda self: "patched"
    config.Net.make = staticmethod(functools.wraps(config.Net.make)(lambda: "remade"))
    config.loss.__defaults__, config.patched = (2,), lambda: "patched"
    config.wrapped = functools.wraps(original := config.wrapped)(lambda: ("wrapped", original()))
    config.guarded = torch.no_grad()(config.guarded)
    config.bump()

    first, second = launch(config.look)
    assert first == second == config.look()
    assert (first["values"][0], first["sees the module"]) == (0.001, ("wrapped", 7))


def test_packages_and_what_a_rank_imports_late(write):
    write("project/__init__", "from project.model import train")
    write("project/config", "LR = 0.1\nOPTIONS = {'steps': 1}\nMODELS, SEEN = [], set()")
    write("project/late", "from project.config import OPTIONS, SEEN\nWIDTH = 1")
    write("project/unused", "import os\nassert 'RANK' not in os.environ")
    write(
        "project/model",
        """
        from project import config
        from project.config import LR

        class Net: ...
        config.MODELS.append(Net)

        def train():
            config.OPTIONS["steps"] += 10
            config.SEEN.add(1)
            from project import late
            return LR, config.LR, config.MODELS, config.BEST, late.WIDTH, late.OPTIONS, late.SEEN
        """,
    )
    import project.late
    import project.unused

    project.config.LR, project.config.BEST, project.late.WIDTH = 0.001, project.model.Net, 2
    expected = 0.1, 0.001, [project.model.Net], project.model.Net, 2, {"steps": 11}, {1}
    assert launch(project.train) == [expected] * 2
    assert project.train() == expected


def test_what_a_module_derives_from_its_rank_stays_unless_the_caller_sets_it(order, module):
    config = module("config", "TOTAL = 64\nSTATE = {'rank': None, 'lr': 0.1}")
    config.TOTAL = 32
    train = module(
        "train",
        """
        import os
        from os import environ
        from random import random
        import config

        RANK = int(os.environ.get("RANK", -1))
        SIZE = int(os.environ.get("WORLD_SIZE", 1))
        BATCH, SEED = config.TOTAL // SIZE, RANK + 100
        OPTIONS = {"rank": RANK, "lr": 0.1}
        config.STATE["rank"] = RANK
        if RANK == 1:
            LAST = True

        def look(rank=RANK):
            last = "LAST" in globals()
            return RANK, rank, environ["RANK"], last, BATCH, SEED, OPTIONS, config.STATE
        """,
    )
    launch(int)
    train.SEED, train.OPTIONS["lr"], config.STATE["lr"] = 5, 0.2, 0.2
    for rank, seen in enumerate(launch(train.look)):
        options = {"rank": rank, "lr": 0.2}
        assert seen == (rank, rank, str(rank), rank == 1, 16, 5, options, options)
    assert len(set(launch(lambda: train.random()))) == 2


def test_a_setting_beside_a_derived_value_is_carried_or_named(order, module):
    config = module(
        "config",
        """
        import os, types
        PLAIN = {"rank": os.environ.get("RANK"), "lr": 0.1}
        OPTIONS = types.SimpleNamespace(rank=os.environ.get("RANK"), lr=0.1)
        """,
    )
    config.PLAIN["lr"] = 0.2
    assert launch(lambda: (config.PLAIN, config.OPTIONS.rank))[1] == ({"rank": "1", "lr": 0.2}, "1")
    config = module("again", Path(config.__file__).read_text())
    config.OPTIONS.lr = 0.2
    if order == "imported before":
        with pytest.raises(RuntimeError, match=r"again\.OPTIONS\.lr differs.*before again is"):
            launch(lambda: config.OPTIONS)
    else:
        assert vars(launch(lambda: config.OPTIONS)[1]) == {"rank": "1", "lr": 0.2}


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ("LORA_RANK = 8\ndef f():\n    return dist.get_rank()", set()),
        ("def f():\n    return dist.get_rank()\nA = f()\nB = A + 1\nC = 1", {("A",), ("B",)}),
        ("def setup():\n    global A\n    A = current_device()", {("A",)}),
        ("A = 'cuda' if torch.cuda.is_available() else 'cpu'", {("A",)}),
        ("try:\n    A = os.environ['RANK']\n    B = 1\nexcept KeyError:\n    C = 1", {("A",)}),
        ("a.b['c'] = os.getpid()\nd.append(a)", {("a", "b", "c"), ("d",)}),
        ("class C:\n    a = os.getpid()\n    b = 1", {("C", "a"), ("C", "__init__")}),
        ("class C:\n    def f(self):\n        return os.getpid()\nA = C()", set()),
        ("class C:\n    def __init__(self):\n        self.a = os.getpid()\nA = C()", {("A",)}),
        ("if __name__ == '__main__':\n    A = dist.get_rank()", set()),
        ("from other import ELSEWHERE as A\nB = other.ELSEWHERE", {("A",), ("B",)}),
        ("import my.other as o\nA = o.ELSEWHERE\nB = my.other.ELSEWHERE", {("A",), ("B",)}),
        ("from third import ELSEWHERE as A\nB = third.ELSEWHERE", set()),
    ],
)
def test_which_variables_are_derived_from_the_rank(source, targets):
    tracer = Tracer()
    tracer.targets("my.other", "my", b"ELSEWHERE = os.getenv('LOCAL_RANK')")
    assert tracer.targets("it", "", source.encode()) == targets


def test_ranks_run_the_version_that_the_caller_imported(start_method, write, module, tmp_path):
    source = "class Net:\n    def version(self):\n        return {}\n\ndef fail():\n    1 / 0"
    model = module("model", source.format(1))
    for edit in (source.format(22), "half an edit ("):
        write("model", edit)
        assert launch(lambda: model.Net().version()) == [1, 1]
    write("model", source.format(333))
    importlib.reload(model)
    (tmp_path / "model.py").unlink()
    assert launch(lambda: model.Net().version()) == [333, 333]
    if start_method == "fork":  # A failure costs the others their interpreters.
        with pytest.raises(RankError, match=r"line 6, in fail\n +1 / 0"):
            launch(model.fail)


def test_an_edit_made_before_launch_was_imported_does_not_run_either(order, write, module):
    model = module("model", "LR = 1\ndef version():\n    return 'old', LR")
    write("model", "LR = 2\ndef version():\n    return 'new', LR")
    assert launch(model.version) == [("old", 1)] * 2


def test_what_cannot_be_carried_is_named_when_a_rank_uses_it(module):
    source = (
        "import sqlite3\nOWN = DB = sqlite3.connect(':memory:')\nLR = 1\nSTATE = {'lock': None}"
    )
    config = module("config", source)
    config.DB, config.LR, config.STATE["lock"] = sqlite3.connect(":memory:"), 2, threading.Lock()
    assert launch(lambda: (config.LR, *config.OWN.execute("select 3"))) == [(2, (3,))] * 2
    with pytest.raises(RankError, match=r"Can't send config\.DB, a Connection"):
        launch(lambda: config.DB.cursor())
    with pytest.raises(RankError, match=r"Can't send config\.STATE\['lock'\], a lock"):
        launch(lambda: config.STATE["lock"] and None)
    config.OWN.close(), config.DB.close()


def test_a_default_that_cannot_be_sent_harms_only_a_rank_that_uses_it(module):
    work = module("work", "def scale(by=1, lock=None):\n  return by\n")
    work.scale.__defaults__ = (2, threading.Lock())
    assert launch(work.scale, world_size=1) == [2]
    with pytest.raises(RankError, match=r"Can't send work\.scale, a lock"):
        launch(lambda: work.scale.__defaults__[1].acquire(), world_size=1)


def test_what_pip_has_installed_beside_the_readers_modules_is_a_library(tmp_path, write):
    lists = {
        "library-1.dist-info/RECORD": "library/__init__.py,,\nlibrary/part.py,,\n",
        "editable.egg-info/SOURCES.txt": "editable.py\n",
    }
    for name, text in lists.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for name in ("library/__init__", "library/part", "editable", "plain"):
        write(name, "")
    names = {"library", "library.part", "editable", "plain"}
    for name in names:
        importlib.import_module(name)
    assert names & set(texts()) == {"editable", "plain"}


def test_a_function_that_the_caller_has_compiled_compiles_in_a_rank_too(module):
    source = "import torch\n@torch.compile(backend='eager')\ndef f(x):\n    return x + 1"
    model = module("model", source)
    before = set(parts(model))
    assert model.f(torch.ones(1)) == 2
    assert set(parts(model)) == before
    assert launch(model.f, torch.ones(1), world_size=1) == [2]


def test_a_module_that_no_rank_imports_is_never_pickled(module):
    source = "LOOKS = []\nclass Data:\n  def __reduce__(self):\n    LOOKS.append(1)\nDATA = Data()"
    data = module("data", source)
    launch(int)
    assert data.LOOKS == []


def test_a_function_from_before_a_reload_does_not_hide_its_module(module):
    model = module("model", "LR = 1\ndef train():\n    return __import__('model').LR")
    stale = model.train
    importlib.reload(model)
    assert launch(stale) == [1, 1]


def test_a_session_gets_each_later_setting_and_keeps_its_own(write, module):
    config = module("config", "LR = OWN = 1")
    config.LR = 2
    with Session(2) as ranks:
        assert ranks.run("import config; config.OWN = 'own'; config.LR") == [2, 2]
        config.LR = 3
        assert ranks.run("config.LR, config.OWN") == [(3, "own")] * 2
        write("config", "LR = 4\nclass New: ...")
        importlib.reload(config)
        assert ranks.run("config.LR, config.New") == [(4, config.New)] * 2
