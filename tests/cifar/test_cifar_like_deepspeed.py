"""The schedules and the config's keys, against DeepSpeed's own definitions."""

import inspect
import itertools

import engine_runs as runs
import pytest
import torch

from everyrank import launch
from everyrank.cifar.engine.config import resolve_config
from everyrank.cifar.engine.config_keys import KEYS, SCHEDULER_PARAMS
from everyrank.cifar.engine.on_deepspeed import load_deepspeed
from everyrank.cifar.engine.schedules import build_scheduler

pytestmark = pytest.mark.usefixtures("plain_environment")

RISE = {"warmup_num_steps": [1, 4], "warmup_type": ["log", "linear"]}
CHOICES = {
    "WarmupLR": RISE | {"warmup_min_lr": [None, 0.1], "warmup_max_lr": [None, 3]},
    "WarmupDecayLR": RISE | {"total_num_steps": [2, 9], "warmup_max_lr": [None, 3]},
    "WarmupCosineLR": RISE
    | {"total_num_steps": [2, 9], "warmup_min_ratio": [None, 0.2], "cos_min_ratio": [None, 0.1]},
    "LRRangeTest": {
        "lr_range_test_min_lr": [None, 0.5],
        "lr_range_test_step_size": [None, 3],
        "lr_range_test_step_rate": [None, 2.5],
        "lr_range_test_staircase": [None, True],
    },
    "OneCycle": {
        "cycle_min_lr": [0.1],
        "cycle_max_lr": [0.7],
        "cycle_first_step_size": [None, 3, 5],
        "cycle_second_step_size": [None, 0, 7],
        "cycle_first_stair_count": [None, 2],
        "cycle_second_stair_count": [None, 0, 3],
        "cycle_momentum": [None, False],
        "decay_step_size": [None, 2],
        "decay_lr_rate": [0.3],
        "decay_mom_rate": [None, 0.01],
    },
}
CYCLE = {"cycle_min_lr": 1e-3, "cycle_max_lr": 2e-2, "cycle_first_step_size": 3}


def settings(make):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=2.0)
    scheduler, group, seen = make(optimizer), optimizer.param_groups[0], []
    for _ in range(18):
        seen += [group["lr"], *group["betas"]]
        scheduler.step()
    return seen


def both_ways(kind, params):
    library = getattr(load_deepspeed(torch.device("cpu")).runtime.lr_schedules, kind)
    scheduler = {"type": kind, "params": params}
    config = resolve_config({"train_batch_size": 1, "scheduler": scheduler}, 1)
    return settings(lambda o: build_scheduler(config, o)), settings(lambda o: library(o, **params))


def with_the_library():
    deepspeed = load_deepspeed(torch.device("cpu"))
    from deepspeed.runtime import config, lr_schedules, precision_config

    curves = []
    for kind, choices in CHOICES.items():
        for values in itertools.product(*choices.values()):
            params = {k: v for k, v in zip(choices, values, strict=True) if v is not None}
            curves.append((kind, params, *both_ways(kind, params)))
    models = {
        "zero_optimization": deepspeed.runtime.zero.config.DeepSpeedZeroConfig,
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
    }
    keys = set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS)
    keys |= {f"zero_optimization.{name}" for name in config._REMOVED_ZERO_CONFIG_KEYS}
    for section, model in models.items():
        for name, field in model.model_fields.items():
            keys |= {f"{section}.{name}", f"{section}.{field.alias or name}"}
    schedulers = {
        kind: set(inspect.signature(getattr(lr_schedules, kind)).parameters)
        for kind in lr_schedules.VALID_LR_SCHEDULES
    }
    one_cycle = runs.ADAM | {"scheduler": {"type": "OneCycle", "params": CYCLE}}
    losses = {}
    for engine, stage in (("deepspeed", 0), ("torch", 1), ("torch", 2)):
        first = runs.start(engine, runs.at(stage, one_cycle))
        early = runs.advance(first, 4)
        resumed = runs.start("deepspeed" if stage == 1 else "torch", runs.at(stage, one_cycle))
        resumed._restore_state(runs.saved(first))
        losses[engine, stage] = torch.cat([early, runs.advance(resumed, 9)])
    losses["unbroken"] = runs.advance(runs.start("deepspeed", one_cycle), 9)
    summed = runs.SGD | {"gradient_allreduce_op": "sum"}
    doubled = runs.SGD | {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}}
    sums = [
        runs.advance(runs.start(*run), 4) for run in (("deepspeed", summed), ("torch", doubled))
    ]
    return {"curves": curves, "keys": keys, "schedulers": schedulers, "losses": losses, "sum": sums}


@pytest.fixture(scope="module")
def library():
    return launch(with_the_library, device="cpu")[0]


def test_every_update_has_deepspeeds_rate_and_betas(library):
    assert {kind for kind, *_ in library["curves"]} == set(SCHEDULER_PARAMS)
    for kind, params, ours, theirs in library["curves"]:
        assert ours == pytest.approx(theirs, abs=1e-12), (kind, params)


def test_every_key_that_deepspeed_defines_has_a_fate(library):
    assert library["keys"] - KEYS.keys() == set()
    own = {"optimizer", "last_batch_iteration"}
    assert library["schedulers"] == {kind: {*p, *own} for kind, p in SCHEDULER_PARAMS.items()}


def test_one_cycle_trains_and_resumes_alike_on_both_engines(library):
    for losses in library["losses"].values():
        torch.testing.assert_close(losses, library["losses"]["unbroken"])


def test_summed_gradients_reach_the_library(library):
    torch.testing.assert_close(*library["sum"])
