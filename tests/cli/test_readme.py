"""The README shows what the commands really print."""

import re
import shlex

from everyrank._base.lessons import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_explanation_of_a_hang_is_the_real_one(python, monkeypatch):
    [(command, shown)] = re.findall(r"(?s)```console\n\$ (everyrank .+?)\n(.+?)\n```", README)
    monkeypatch.chdir(ROOT)
    (done,) = python("-m", *shlex.split(command))
    assert (done.returncode, done.stdout, done.stderr.strip()) == (1, "", shown)


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"(?m)^(make test\S*) +#", README)
    assert command in (ROOT / ".ci/run").read_text(encoding="utf-8").splitlines()
