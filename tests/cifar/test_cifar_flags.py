"""How flags, the recipe and a config file combine."""

import json
import re
import runpy
import sys
import tomllib

import pytest
import torch

from everyrank._base.lessons import ROOT, find_lesson
from everyrank.cifar import ConfigError, _flags
from everyrank.cifar._flags import UsageError, build_parser
from everyrank.cifar.recipes.lenet import MoEOptions

ON, OFF, AUTO = ({"enabled": value} for value in (True, False, "auto"))


@pytest.fixture
def plan(tmp_path):
    def plan(flags, config=None, device="cpu"):
        words = flags.split()
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps({"train_batch_size": 16} | config))
            words += ["--deepspeed_config", str(tmp_path / "config.json")]
        return _flags.plan(build_parser("cifar").parse_args(words), 2, device, images=100)

    return plan


@pytest.mark.parametrize(
    ("flags", "config", "device", "dtype"),
    [
        ("", None, "cpu", "fp32"),
        ("", None, "xpu", "bf16"),
        ("--dtype fp32", None, "xpu", "fp32"),
        ("--dtype fp16", None, "cpu", "fp16"),
        ("", {}, "xpu", "fp32"),
        ("", {"fp16": ON, "bf16": AUTO}, "xpu", "fp16"),
        ("", {"fp16": AUTO, "bf16": AUTO}, "xpu", "bf16"),
        ("", {"fp16": AUTO, "bf16": AUTO}, "cpu", "fp32"),
        ("--dtype bf16", {"fp16": OFF}, "cpu", "bf16"),
        ("--dtype bf16", {"bfloat16": AUTO}, "cpu", "bf16"),
    ],
)
def test_the_precision(plan, flags, config, device, dtype):
    assert plan(flags, config, device).config.precision == dtype


@pytest.mark.parametrize(("major", "dtype"), [(7, "fp16"), (8, "bf16")])
def test_an_older_gpu_gets_fp16(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (major, 0))
    assert _flags.default_dtype("cuda") == dtype


def test_fp16_scales_the_loss_as_deepspeeds_example_does(plan):
    fp16 = plan("--dtype fp16").config.section("fp16")
    assert (fp16["initial_scale_power"], fp16["loss_scale_window"]) == (15, 500)


def test_the_stage_comes_from_the_flag_or_the_file(plan):
    assert plan("").config.stage == 0
    assert plan("--stage 3").config.stage == 3
    assert plan("", {"zero_optimization": {"stage": 2}}).config.stage == 2
    assert plan("--stage 1", {"zero_optimization": {"stage": "auto"}}).config.stage == 1


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("--stage 0", {"zero_optimization": {"stage": 2}}, '"zero_optimization.stage" to 2'),
        ("--dtype fp32", {"fp16": ON}, '"fp16.enabled" to true'),
        ("--dtype bf16", {"bf16": OFF}, '"bf16.enabled" to false'),
        ("--stage 1", {"zero_optimization": [1]}, "must be an object"),
    ],
)
def test_a_flag_never_overrules_the_file_silently(plan, flags, config, message):
    with pytest.raises(ConfigError, match=message):
        plan(flags, config)


def test_a_decay_ends_with_the_epochs_even_if_the_run_stops_early(plan):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    job = plan("--epochs 5 --max-steps 7", {"scheduler": scheduler})
    assert job.config.values["scheduler.params.total_num_steps"] == job.planned_steps(100) == 30
    assert job.last_step(100) == 7


def test_a_missing_deepspeed_is_found_before_any_rank_starts(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ConfigError, match="pip install"):
        plan("--engine deepspeed")


def test_without_deepspeed_its_lesson_stops_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [wanted] = project["optional-dependencies"]["deepspeed"]
    with pytest.raises(SystemExit, match=re.escape(f'pip install "{wanted}"')):
        runpy.run_path(str(find_lesson("real_deepspeed").script))


def test_the_flags_for_experts(plan):
    assert plan("--moe --noisy-gate-policy None").experts == MoEOptions()
    flags = "--ep-world-size 2 --num-experts 2 4 --mlp-type residual --top-k 2 --min-capacity 3"
    assert plan(f"--moe {flags} --moe-param-group").experts == MoEOptions(
        2, (2, 4), "residual", 2, 3, None, True
    )
    assert plan(flags).experts is None
    idle = _flags.idle_flags(build_parser("cifar").parse_args(flags.split()))
    assert idle == [word for word in flags.split() if word.startswith("--")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ep-world-size 3", "use one of 1, 2, 4"),
        ("--ep-world-size 2 --num-experts 2 3", "has 3, .* a multiple of 2"),
        ("--top-k 2", "at least 2"),
        ("--noisy-gate-policy RSample --top-k 2 --num-experts 2", "needs --top-k 1"),
        ("--stage 3 --engine deepspeed", "do not work at stage 3"),
    ],
)
def test_expert_flags_that_do_not_fit_together_name_the_fix(flags, message):
    args = build_parser("cifar").parse_args(["--moe", *flags.split()])
    with pytest.raises(ConfigError, match=message):
        _flags.plan(args, 4, "cpu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ep-world-size 0", "from 1 up"),
        ("--num-experts 0", "from 1 up"),
        ("--num-experts", "at least one"),
        ("--top-k 3", "choose from '?1'?, '?2"),
        ("--min-capacity -1", "from 0 up"),
        ("--mlp-type wide", "choose from .*standard.*residual"),
        ("--noisy-gate-policy jitter", "choose from .*RSample.*Jitter"),
    ],
)
def test_a_wrong_value_of_an_expert_flag_names_the_fix(plan, capsys, flags, message):
    with pytest.raises(SystemExit):
        plan(f"--moe {flags}")
    assert re.search(f"{flags.split()[0]}: .*{message}", capsys.readouterr().err)


@pytest.mark.parametrize("flags", ["--stage 1", "--engine deepspeed", "--moe"])
def test_a_recipe_with_its_own_optimizer_refuses_what_it_cannot_do(plan, flags):
    with pytest.raises(UsageError, match="--recipe fast"):
        plan(f"--recipe fast --batch-size 20 {flags}")
