"""What we assume of PyTorch's files and functions, and that nothing else assumes as much."""

import ast
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import everyrank
from everyrank._torch import source

TORCH, PACKAGE = Path(torch.__file__).parent, Path(everyrank.__file__).parent


@pytest.mark.parametrize("prefix", [*source.PARTS, *source.WAITS_IN_CPP])
def test_a_file_that_we_name_is_there(prefix):
    found = list(TORCH.glob(f"{prefix}*"))
    assert found and source.torch_path(str(found[0])).startswith(prefix)


@pytest.mark.parametrize("name", source.DDP_METHODS)
def test_ddp_has_the_methods_that_we_name(name):
    file = sys.modules[DistributedDataParallel.__module__].__file__
    assert name in vars(DistributedDataParallel) and source.role(file, name)[1]


@pytest.mark.parametrize("name", [*source.LAZY_IMPORTS, *source.HELPER_THREADS])
def test_a_module_that_we_name_is_there(name):
    assert find_spec(name)


def test_the_backward_pass_leaves_python_where_we_expect():
    callers, y = [], torch.ones(1, requires_grad=True) * 2
    y.register_hook(lambda _: callers.append(sys._getframe(1)))
    y.backward()
    assert source.runs_backward(callers[0])
    assert source.torch_path(callers[0].f_code.co_filename) in source.WAITS_IN_CPP


@pytest.mark.ranks(1)
def test_ddp_says_which_parameters_it_still_waits_for():
    class Pair(torch.nn.ModuleList):
        def forward(self, x):
            return self[0](x)

    pair = Pair(torch.nn.Linear(1, 1) for _ in range(2)).to(everyrank.current_device())
    pair[0].bias.requires_grad_(False)
    ddp = DistributedDataParallel(pair)
    assert source.without_gradient(ddp) == []
    ddp(torch.ones(1, device=everyrank.current_device())).backward()
    assert source.without_gradient(ddp) == ["1.weight", "1.bias"]


def private_uses(text):
    """Find private names that are imported from PyTorch, or reached from such an import."""
    tree, roots, dotted = ast.parse(text), set(), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.partition(".")[0] == "torch":
                    roots.add(alias.asname or alias.name.partition(".")[0])
                    dotted.append(path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (chain := re.match(r"[\w.]+", ast.unparse(node))):
            dotted += [chain[0]] if chain[0].partition(".")[0] in roots else []
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.]+", str(node.value)):
            dotted.append(node.value)
    return sorted({name for name in dotted if re.search(r"\._(?!_)", name)})


def test_the_search_for_private_uses():
    text = "import torch.distributed as d\nfrom torch._C import X\nd._a(d.__name__, own._b)"
    assert private_uses(text + "\nload('torch._e')") == ["d._a", "torch._C.X", "torch._e"]


def test_private_pytorch_is_used_in_one_place_only():
    others = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("_torch/*.py"))
    uses = {str(path): private_uses(path.read_text("utf-8")) for path in others}
    assert {path: names for path, names in uses.items() if names} == {}
