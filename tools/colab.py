"""A pytest plugin for ``make test-colab``: fail a test whose kernel lacks Colab's versions."""

import re
from typing import Any

import pytest

from everyrank._base.lessons import ROOT

PINS = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / ".ci/colab.txt").read_text()))
_MODULES = ("IPython", "ipykernel", "psutil")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: Any) -> None:
    in_a_notebook = item.path.suffix == ".ipynb"
    kernel = item.parent.kernel.kc if in_a_notebook else item.funcargs["opened"].kernel
    asked = {name: f"__import__('{name}').__version__" for name in _MODULES}
    reply = kernel.execute("", silent=True, user_expressions=asked, reply=True, timeout=60)
    answers = reply["content"]["user_expressions"]
    found = {name: answer["data"]["text/plain"] for name, answer in answers.items()}
    wanted = {name: repr(PINS[name.lower()]) for name in _MODULES}
    assert found == wanted, f"The kernel has {found}, and Colab {wanted}."
