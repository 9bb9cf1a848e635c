"""`%%ranks`, the debugger and rich output, in a real kernel."""

import sys
import textwrap
import time

import psutil
import pytest

from tools import kernels

SETUP = """
    %%ranks 2
    import os, time, torch, torch.distributed as dist
    rank = dist.get_rank()
"""


class Notebook:
    def __init__(self, environ, folder):
        self.manager = kernels.manager()
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(env=environ | {"TMPDIR": str(folder)}, cwd=str(folder))
        self.kernel = self.manager.client()
        self.kernel.start_channels()
        self.kernel.wait_for_ready(120)
        self.run("%load_ext everyrank\nimport torch, torch.distributed as dist")
        self.run("from everyrank import figures, launch, record")

    def run(self, source, typed=None, interrupt_at=None):
        """Return the cell as its reader would see it, once each update has replaced its display."""
        self.outputs, self.prompts, self.updates, answers = [], [], 0, iter(typed or ())

        def take(message):
            kind, content = message["msg_type"], message["content"]
            name = content.get("transient", {}).get("display_id")
            if kind == "stream":
                self.outputs.append({"text": content["text"]})
                if content["text"] == interrupt_at:
                    self.manager.interrupt_kernel()
            elif kind == "error":
                self.outputs.append({"text": "\n".join(content["traceback"])})
            elif kind in ("display_data", "execute_result"):
                text = content["data"]["text/plain"] + "\n"
                self.outputs.append({"text": text, "name": name, **content["data"]})
            elif kind == "update_display_data":
                self.updates += 1
                [shown] = [each for each in self.outputs if each.get("name") == name]
                shown["text"] = content["data"]["text/plain"] + "\n"

        def answer(request):
            self.prompts.append(request["content"]["prompt"])
            line = next(answers)
            self.kernel.input(line() if callable(line) else line)

        reply = self.kernel.execute_interactive(
            textwrap.dedent(source).strip(), timeout=120, output_hook=take, stdin_hook=answer,
            allow_stdin=typed is not None, stop_on_error=False,
        )  # fmt: skip
        self.number = reply["content"]["execution_count"]
        return "".join(each["text"] for each in self.outputs)

    def close(self):
        self.kernel.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def opened(child_environment, tmp_path_factory):
    notebook = Notebook(child_environment, tmp_path_factory.mktemp("kernel"))
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(opened):
    opened.run("%ranks stop")
    assert opened.run(SETUP) == ""
    return opened


def test_the_last_expression_is_shown_once_for_ranks_that_agree(notebook):
    assert notebook.run("%%ranks\nx = 5\nx") == "Ranks 0 and 1: 5\n"
    assert notebook.run("%%ranks 2\nx + rank") == "Rank 0: 5\nRank 1: 6\n"
    assert notebook.run("%%ranks\nx;") == ""
    assert notebook.run("%%ranks --on 1\nprint('me'); rank") == "me\nRank 1: 1\n"
    grown = notebook.run("%%ranks 3\nimport torch.distributed as d\nd.get_rank() > 0")
    assert grown.endswith("old ranks have ended.\nRank 0: False\nRanks 1 and 2: True\n")


def test_values_that_only_look_alike_are_shown_apart_with_where_they_differ(notebook):
    text = notebook.run("%%ranks\nbig = torch.zeros(2000); big[1000] = rank; big")
    zeros = "tensor([0., 0., 0.,  ..., 0., 0., 0.])"
    assert text.splitlines() == [
        f"Rank 0: {zeros}",
        f"Rank 1: {zeros}",
        "Ranks 0 and 1 look alike, but first differ at [1000]: 0.0 and 1.0",
    ]
    assert notebook.run("%%ranks\ndist.all_reduce(big); big") == f"Ranks 0 and 1: {zeros}\n"
    notebook.run("%%ranks\nclass Closed:\n    __reduce_ex__, __repr__ = None, lambda self: 'same'")
    assert notebook.run("%%ranks\nClosed()") == "Rank 0: same\nRank 1: same\n"


def test_a_models_weights_decide_whether_ranks_agree_on_it(notebook):
    made = "%%ranks\ntorch.manual_seed(rank); model = torch.nn.Linear(2, 2); model"
    assert "first differ at .weight[0, 0]: " in notebook.run(made)
    wrapped = notebook.run("%%ranks\ntorch.nn.parallel.DistributedDataParallel(model)")
    assert wrapped.startswith("Ranks 0 and 1:\nDistributedDataParallel(")
    sharded = "%%ranks\nfrom torch.distributed.fsdp import fully_shard\nfully_shard(model)"
    assert "first differ at .weight.to_local()[0, 0]: " in notebook.run(sharded)


def test_a_shown_value_is_let_go_before_the_next_cell(notebook):
    notebook.run("%%ranks\nimport weakref; t = [torch.ones(1)]; gone = weakref.ref(t[0]); t.pop()")
    assert notebook.run("%%ranks\ngone() is None") == "Ranks 0 and 1: True\n"


def test_values_go_in_and_out_and_a_restart_forgets(notebook):
    notebook.run("scale = 3")
    notebook.run("%%ranks --in scale --out y\ny = torch.tensor(scale * rank)")
    assert notebook.run("y") == "[tensor(0), tensor(3)]\n"
    notebook.run("%ranks restart")
    assert "NameError" in notebook.run("%%ranks\ny")
    assert notebook.run("%ranks") == "There are 2 ranks.\n"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("%%ranks 0", "world_size"),
        ("%%ranks two", "invalid int"),
        ("%%ranks --on 2", "from 0 to 1"),
        ("%%ranks --in nothing", "no such variable"),
        ("%%ranks --out nothing", "NameError"),
        ("%%ranks 3 --device toaster", "not a device type"),
        ("%ranks 4", "begin its cell with %%ranks"),
    ],
)
def test_a_bad_line_is_explained_and_costs_no_variable(notebook, line, text):
    assert text in notebook.run(f"{line}\npass")
    assert notebook.run("%%ranks\nrank") == "Rank 0: 0\nRank 1: 1\n"


def test_errors_name_the_cell_and_none_of_our_files(notebook):
    for code in ("1 / rank", "rank +"):
        text = notebook.run(f"%%ranks\npass\n{code}")
        assert f"Cell In[{notebook.number}], line 3" in text and code in text
        assert "_launch" not in text
    text = notebook.run("%%ranks\nif rank == 0:\n    dist.barrier()")
    assert f"Cell In[{notebook.number}]" in text and "variables are lost" in text
    assert notebook.run("%%ranks\n1").endswith("Ranks 0 and 1: 1\n")


def test_a_launchs_error_begins_with_its_explanation(notebook):
    text = notebook.run("""
        def lonely():
            if dist.get_rank() == 0: dist.barrier()
        launch(lonely)
    """)
    assert text.startswith("everyrank.DeadlockError: ") and f"Cell In[{notebook.number}]" in text
    assert text.endswith("Launched by line 3: launch(lonely)") and "_launch" not in text
    notebook.run("def divide():\n    return 1 / dist.get_rank()")
    text = notebook.run("launch(divide)")
    assert text.startswith("everyrank.RankError: Rank 0 of 2 raised ZeroDivisionError")
    assert f"Cell In[{notebook.number - 1}], line 2, in divide\n    return 1 / dist" in text
    assert "_launch" not in text


def test_a_variable_that_cannot_be_sent_is_one_line(notebook):
    notebook.run("import threading; lock = threading.Lock()")
    [line] = notebook.run("%%ranks --in lock\npass").splitlines()
    assert "Can't send lock" in line


def test_matplotlib_inline_is_accepted_and_other_magics_get_one_line(notebook):
    cell = '%%ranks --on 0\n%matplotlib inline\nprint("""\n%time""")\n1 / 0'
    assert notebook.run(cell).startswith("\n%time\n")
    assert f"Cell In[{notebook.number}], line 5" in notebook.outputs[-1]["text"]
    for magic in ("%time x = 1", "files = !ls", "%matplotlib widget"):
        [line] = notebook.run(f"%%ranks\nprint('ran')\n{magic}").splitlines()
        assert magic in line and "plain Python" in line


def test_magics_in_a_launched_function(notebook):
    inside = "def f():\n    {}\n    return 7\nlaunch(f)"
    assert notebook.run(inside.format("%matplotlib inline")) == "[7, 7]\n"
    assert "plain Python" in notebook.run(inside.format("!ls")).splitlines()[0]


def test_a_recording_spans_cells(notebook):
    notebook.run("recording = record(); timeline = recording.__enter__()")
    notebook.run("%%ranks\ndist.barrier()")
    notebook.run("%%ranks\ndist.all_reduce(torch.ones(1))")
    names = "recording.__exit__(None, None, None); [e.name for e in timeline.collectives(rank=1)]"
    assert notebook.run(names) == "['barrier', 'all_reduce']\n"


def test_figures_and_displays_appear_by_rank(notebook):
    notebook.run("""
        def draw():
            import matplotlib.pyplot as plt
            from IPython.display import HTML, display as imported
            print("before")
            plt.plot([0, dist.get_rank()]); plt.show()
            figures.show(figures.subplots()[0], alt="Empty axes.")
            display(HTML("<b>bold</b>"))
            imported("first", display_id=True).update("second")
            print("after")
        launch(draw);
    """)
    lines = "".join(each["text"] for each in notebook.outputs).splitlines()
    assert (
        sorted(line for line in lines if line.startswith("Rank"))
        == ["Rank 0:"] * 4 + ["Rank 1:"] * 4
    )
    assert (lines[0], lines[-1], lines.count("'second'")) == ("before", "after", 2)
    images = [each["image/png"] for each in notebook.outputs if "image/png" in each]
    assert len(images) == 4 and len(set(images)) == 3 and all(i.startswith("iVBOR") for i in images)
    assert [each["text/html"] for each in notebook.outputs if "text/html" in each] == [
        "<b>bold</b>"
    ] * 2
    notebook.run("%%ranks --on 1\nimport matplotlib.pyplot as plt\nplt.plot([1]);")
    assert sum("image/png" in each for each in notebook.outputs) == 1


def test_a_figure_that_a_launch_leaves_open_is_shown_once(notebook):
    notebook.run("""
        def draw():
            import matplotlib.pyplot as plt
            plt.plot([0, dist.get_rank()])
            return plt.gcf()
        returned = launch(draw)
    """)
    kinds = ["image" if "image/png" in each else each["text"] for each in notebook.outputs]
    assert "".join(kinds) in ("Rank 0:\nimageRank 1:\nimage", "Rank 1:\nimageRank 0:\nimage")


@pytest.mark.parametrize("module", ["tqdm.auto", "tqdm.notebook"])
def test_each_rank_has_one_bar_in_order_with_its_prints(notebook, module):
    lines = notebook.run(f"""
        %%ranks
        from {module} import tqdm
        print("start", rank)
        for _ in tqdm(range(5), mininterval=0):
            dist.barrier()
        print("end", rank)
    """).splitlines()
    assert len(lines) == 6 and notebook.updates >= 10
    for rank in "01":
        start, bar, end = (line for line in lines if line[-1] == rank or f"Rank {rank}" in line)
        assert (start, end) == (f"start {rank}", f"end {rank}") and "5/5" in bar


def test_a_widget_bar_that_the_notebook_imported_works_in_a_launch(notebook):
    notebook.run("from tqdm.notebook import tqdm, trange")
    text = notebook.run("launch(lambda: sum(tqdm(range(3))) + sum(trange(4)), world_size=1)")
    assert "3/3" in text and "4/4" in text and text.endswith("[9]\n")


def test_logging_follows_the_notebook(notebook):
    notebook.run(
        "import logging; logging.basicConfig(level='INFO', format='%(rank)s: %(message)s')"
    )
    text = notebook.run("%%ranks\nimport logging; logging.info('here')")
    notebook.run("logging.root.handlers.clear(); logging.root.setLevel('WARNING')")
    assert text == "0: here\n1: here\n"


def test_spawned_workers_get_a_dataset_from_a_cell(notebook):
    text = notebook.run("""
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 3
            def __getitem__(self, n): return n * n
        def load():
            loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="spawn")
            return [int(n) for n in loader]
        launch(load, world_size=1)
    """)  # noqa: E501
    assert text == "[[0, 1, 4]]\n"


def test_an_interrupt_of_a_launch_shows_each_ranks_line(notebook):
    text = notebook.run(
        """
        def uneven():
            dist.barrier()
            while dist.get_rank() == 1: pass
            print("waiting"); dist.all_reduce(torch.ones(1))
        launch(uneven)
        """,
        interrupt_at="waiting\n",
    )
    assert "while dist.get_rank() == 1: pass" in text and "dist.all_reduce(torch" in text
    assert text.endswith("KeyboardInterrupt") and "_launch" not in text


def test_ranks_take_turns_at_a_breakpoint(notebook):
    text = notebook.run("%%ranks\nx = 40 + rank\nbreakpoint()\nx", ["p x", "!x += 100", "c"] * 2)
    first, second = notebook.prompts[0], notebook.prompts[3]
    assert notebook.prompts == [first] * 3 + [second] * 3
    assert {first, second} == {"(Pdb, rank 0) ", "(Pdb, rank 1) "}
    assert "\n40\n" in text and "\n41\n" in text and text.endswith("Rank 0: 140\nRank 1: 141\n")


def test_the_debugger_knows_a_cells_lines_and_shows_none_of_ours(notebook):
    cell = "%%ranks --on 0\nbreakpoint()\na = 1\nb = 2\nc = 3\na + b + c"
    text = notebook.run(cell, ["n", "b 6", "c", "w", "up", "c"])
    name = f"Cell In[{notebook.number}]"
    assert "-> a = 1" in text and f"Breakpoint 1 at {name}:6" in text
    assert text.count(f"> {name}(6)<module>()\n-> a + b + c") == 2 and "Oldest frame" in text
    assert ".py" not in text and text.endswith("Rank 0: 6\n")
    assert notebook.run("%%ranks\nimport sys; sys.gettrace() is None") == "Ranks 0 and 1: True\n"


@pytest.mark.parametrize(
    "cell",
    [
        "%%ranks --on 0\nbreakpoint()\nx = 1\nx",
        "def f():\n    breakpoint()\n    return 1\nlaunch(f, world_size=1)",
    ],
    ids=["ranks", "launch"],
)
def test_stepping_past_the_readers_last_line_ends_the_debugger(notebook, cell):
    text = notebook.run(cell, ["w", *["n"] * 9, "c"])
    assert len(notebook.prompts) <= 5 and text.endswith(("Rank 0: 1\n", "[1]\n"))
    assert "_launch" not in text and "torch" not in text


@pytest.mark.parametrize("stop", ["dist.breakpoint(1)", "dist.get_rank() and breakpoint()"])
def test_the_others_wait_without_being_accused_or_timed_out(notebook, stop):
    def slowly():
        time.sleep(4)
        return "until 5"  # From Python 3.13, pdb stops on the breakpoint's line, not the next.

    source = f"""
        def step():
            x = torch.ones(1)
            {stop}
            dist.all_reduce(x)
            return x.item()
        launch(step, timeout=3.5)
    """
    text = notebook.run(source, [slowly, "p x", "c"])
    assert notebook.prompts == ["(Pdb, rank 1) "] * 3
    assert "-> return x.item()" in text and text.endswith("tensor([2.])\n[2.0, 2.0]\n")


def test_a_post_mortem_is_on_the_rank_that_raised(notebook):
    notebook.run("%%ranks\ndef f(n): return 1 / n\nf(1 - rank)")
    text = notebook.run("%ranks debug", ["p n, rank", "q"])
    assert notebook.prompts == ["(Pdb, rank 1) "] * 2 and "(0, 1)" in text
    assert notebook.run("%%ranks\nf(2)") == "Ranks 0 and 1: 0.5\n"
    assert "-> def f(n): return 1 / n" in text
    for cell in ("pass", "rank +"):
        notebook.run(f"%%ranks\n{cell}")
        [line] = notebook.run("%ranks debug").splitlines()
        assert "nothing to debug" in line
    source = "launch(lambda n=7: n / dist.get_rank(), debug=True)"
    text = notebook.run(source, ["p n * 6", "c"])
    assert notebook.prompts == ["(Pdb, rank 0) "] * 2 and "\n42\n" in text and "RankError" in text


def test_quitting_and_a_client_with_no_input(notebook):
    assert "stopped from its debugger" in notebook.run("%%ranks --on 0\nbreakpoint()\n1", ["q"])
    assert "needs a terminal or a notebook" in notebook.run("%%ranks\nbreakpoint()\n1")
    assert notebook.run("%%ranks\nrank") == "Rank 0: 0\nRank 1: 1\n"


def test_a_killed_kernel_leaves_no_process(notebook, survivors):
    """This ends the file's kernel, so it comes last."""
    kernel = psutil.Process(notebook.manager.provisioner.pid)
    started = kernel.children(recursive=True)
    kernel.kill()
    assert len(started) >= 3 and survivors(started) == []
