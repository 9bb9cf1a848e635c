"""Parts of lessons under conditions that other hardware brings, imitated on the CPU."""

import ast
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from everyrank import RankError, launch
from everyrank._lessons import ROOT, find_lesson

pytestmark = pytest.mark.usefixtures("plain_environment")


def borrow(lesson, *names):
    """Run only a lesson's imports, and the first statement that defines each of ``names``."""
    namespace, missing = {"__name__": "__main__"}, set(names)
    for node in ast.parse(find_lesson(lesson).read()).body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else None
        name = getattr(node, "name", name)
        if missing and (name in missing or isinstance(node, ast.Import | ast.ImportFrom)):
            exec(compile(ast.Module([node], []), lesson, "exec"), namespace)
            missing.discard(name)
    assert not missing
    return namespace


def test_data_and_evaluation_trains_where_a_move_replaces_the_parameters():
    names = "inputs", "labels", "batches", "streams", "make_model", "train_unevenly"
    train = borrow("data_and_evaluation", *names)["train_unevenly"]

    def train_with_replacement():
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        return train(True)

    assert_close(launch(train_with_replacement), launch(train, True))


def test_fast_cifars_comparison_survives_tf32(monkeypatch):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    names = "data", "shuffled", "sample", "OneAtATime", "batches", "train"
    train = borrow("fast_cifar", *names)["train"]

    def losses(channels_last, heeds_the_switch):
        """Only the kernel for channels-last uses TF32, which is the worst case."""
        exact = nn.Conv2d._conv_forward

        def tf32(x):  # 10 bits of float32's 23
            rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
            return x + (rounded - x.detach())

        def convolve(self, x, weight, bias):
            if channels_last and (torch.backends.cudnn.allow_tf32 or not heeds_the_switch):
                x, weight = tf32(x), tf32(weight)
            return exact(self, x, weight, bias)

        nn.Conv2d._conv_forward = convolve
        return train(True, True, channels_last)[:10]

    plain, heeding, ignoring = (
        launch(losses, *case)[0] for case in [(False, True), (True, True), (True, False)]
    )
    assert_close(heeding, plain, rtol=1e-5, atol=0)
    assert not torch.allclose(ignoring, plain, rtol=1e-5, atol=0)


def test_hangs_takes_any_abort_but_no_exception():
    lesson = borrow("hangs", "unaided")
    os, unaided = lesson["os"], lesson["unaided"]
    assert unaided(lambda: (os.write(2, b"other words"), os._exit(3))).startswith("other words")
    with pytest.raises(RankError, match="ZeroDivisionError"):
        unaided(lambda: 1 / 0)


def test_gloos_last_words_are_among_those_quoted():
    lesson = borrow("hangs", "count_labels", "unaided")
    logs = lesson["unaided"](lesson["count_labels"])
    texts = ["op.preamble.length <= op.nbytes", "op.nread == op.preamble.nbytes"]
    page = (ROOT / "docs/troubleshooting.rst").read_text(encoding="utf-8")
    assert all(text in page and text in find_lesson("hangs").read() for text in texts)
    if sys.platform != "win32":  # There, an uncaught C++ exception need not print anything.
        assert any(text in logs for text in texts), logs
