"""What must hold for the course's real lessons."""

import ast
import inspect
import os
import re
import subprocess
import sys

import nbformat
import pytest

from everyrank import check
from everyrank._base.lessons import all_lessons, find_lesson
from tools import ENVIRONMENT
from tools.exercises import trials, wrong_answers

VENDOR = re.compile(r"(cuda|nccl)(:\w*)?|(\w+:\w+,)*cuda:nccl(,\w+:\w+)*", re.IGNORECASE)


def deciding_literals(source):
    """Return the lines where "cuda" or "nccl" is used as a value, and not merely printed."""
    tree = ast.parse(source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def printed(node):
        parent = parents[node]
        if isinstance(parent, ast.JoinedStr):
            return printed(parent)
        return isinstance(parent, ast.Call) and ast.unparse(parent.func) == "print"

    def decides(node):
        if isinstance(node, ast.Attribute):
            # DataParallel, which one lesson shows, runs on no other vendor's devices.
            asks = ast.unparse(parents[node]) == "torch.cuda.is_available"
            return node.attr in ("cuda", "NCCL", "is_nccl_available") and not asks
        return isinstance(node, ast.Constant) and VENDOR.fullmatch(str(node.value))

    return [node.lineno for node in ast.walk(tree) if decides(node) and not printed(node)]


def planted(line):
    """Return a real lesson with that line at its end, and the line's number."""
    source = find_lesson("ddp_basics").read() + line
    return source, len(source.splitlines())


@pytest.mark.parametrize(
    "line",
    [
        "if device.type == 'cuda': pass",
        "print(backend in ('gloo', 'NCCL'))",
        "init_process_group('cpu:gloo,cuda:nccl')",
        "x.to(f'cuda:{rank}')",
        "x.cuda()",
        "torch.cuda.synchronize()",
        "init_process_group(dist.Backend.NCCL)",
    ],
)
def test_a_vendor_planted_in_a_lesson_is_found(line):
    source, number = planted(line)
    assert deciding_literals(source) == [number]


@pytest.mark.parametrize("name", all_lessons())
def test_no_vendor_literal_decides_anything(name):
    assert deciding_literals(find_lesson(name).read()) == []


HARNESS = {"mock", "cloudpickle", "getsource", "exec", "subprocess", "is_torchelastic_launched"}


def signs_of_a_harness(source):
    """Return the lines with a mock, a built program, a private attribute or a sop to mypy."""
    lines = [source[: sop.start()].count("\n") + 1 for sop in re.finditer("type: ?ignore", source)]
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) if re.fullmatch(r"_[^_].*", name) or name in HARNESS:
                lines.append(node.lineno)
            case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=name):
                lines += [node.lineno] * bool(HARNESS & set(name.split(".")))
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(name), *_]) if name[0] == "_":
                lines.append(node.lineno)
            case ast.AnnAssign(annotation=ast.Name(id="Any")) if node.value:
                lines.append(node.lineno)
            case ast.Assert(msg=None) if re.fullmatch(r"\S+ is not None", ast.unparse(node.test)):
                lines.append(node.lineno)
    return sorted(set(lines))


@pytest.mark.parametrize(
    "line",
    [
        "from unittest.mock import patch",
        "text = inspect.getsource(f)",
        "torch._C.thing()",
        "getattr(torch, '_C')",
        "group: Any = new()",
        "assert p.grad is not None",
        "y = 2  # type: ignore",
    ],
)
def test_a_harness_planted_in_a_lesson_is_found(line):
    source, number = planted(line)
    assert signs_of_a_harness(source) == [number]


def run(folder, *arguments):
    env = os.environ | ENVIRONMENT | {"EVERYRANK_FIGURES": str(folder)}
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun stop its ranks.
    assert process.returncode == 0, stderr
    return stdout


def numbers(words, source):
    """Return the values of those words that are numbers, or constants of the lesson."""
    constants = {}
    for names, values in re.findall(r"(?m)^([A-Z_, ]+) = ([\d., ]+)(?:#.*)?$", source):
        constants |= dict(zip(names.split(", "), values.split(", "), strict=False))
    texts = [constants.get(word, word).strip() for word in words]
    return [int(text) for text in texts if text.isdigit()]


def most_ranks(source):
    """Return the largest ``world_size=``. An open exercise gets no further than its first."""
    return max([2, *numbers(re.findall(r"world_size=\(?(\w+)", source), source)])


# Each takes as long as its notebook, so `make test-tools` tries one and `make test-slow` the rest.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "ddp_basics" else [pytest.mark.slow])
        for name in all_lessons()
    ],
)
def test_a_lesson_runs_under_torchrun(name, tmp_path):
    lesson = find_lesson(name)
    ranks = most_ranks(lesson.read())
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
    ]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    stdout = run(tmp_path, *torchrun, *rendezvous, str(lesson.script))
    figures = lesson.notebook.read_text(encoding="utf-8").count('"text/plain": [\n       "Figure: ')
    assert "This exercise is still open" in stdout and "Not yet" not in stdout
    assert stdout.count("Figure: ") == len(list(tmp_path.glob("figure_*.png"))) == figures


@pytest.mark.parametrize("name", all_lessons())
def test_a_lesson_has_a_figure_and_an_exercise(name):
    cells = nbformat.read(find_lesson(name).notebook, as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert trials(cells)


def sizes_checked(source):
    """Return the numbers of ranks of each call of ``check``."""
    default = inspect.signature(check).parameters["world_size"].default
    return [
        numbers(re.findall(r"\w+", given), source) if given else list(default)
        for given in re.findall(r"(?m)^ *check\(.*?(?:world_size=(.*))?\)$", source)
    ]


def test_the_search_for_sizes():
    source = "N = 4\ncheck(f)\ncheck(f, world_size=N)\n  check(f, x, world_size=(N, 3))"
    assert sizes_checked(source) == [[2, 3], [4], [4, 3]]


@pytest.mark.parametrize("name", all_lessons())
def test_an_exercise_is_tried_on_several_numbers_of_ranks(name):
    [sizes] = sizes_checked(find_lesson(name).read())
    assert len(set(sizes)) > 1
    powers_of_two = {size.bit_count() == 1 for size in sizes}
    # The butterfly is defined for powers of two alone.
    assert powers_of_two == ({True} if name == "ring_all_reduce" else {True, False})


@pytest.mark.parametrize("name", all_lessons())
def test_an_exercise_has_three_more_wrong_answers(name):
    answers = wrong_answers(find_lesson(name).notebook).values()
    assert len({ast.dump(ast.parse(code)) for code in answers}) >= 3


@pytest.mark.parametrize("name", all_lessons())
def test_a_lesson_has_no_harness(name):
    assert signs_of_a_harness(find_lesson(name).read()) == []
