"""The schedules and the config's keys, against DeepSpeed's own definitions."""

import inspect
import itertools

import engine_runs as runs
import pytest
import torch

from everyrank import launch
from everyrank.cifar.engine.config import ConfigError, resolve_config
from everyrank.cifar.engine.config_keys import KEYS, PASSED_ON, SCHEDULER_PARAMS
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

OF_PYTORCH = {
    "Adadelta": {"lr": 1.0, "rho": 0.8},
    "Adagrad": {"lr": 0.01, "lr_decay": 0.1, "eps": 1e-4},
    "Adamax": {"lr": 0.01, "eps": 1e-4},
    "RAdam": {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RMSprop": {"lr": 0.001, "eps": 1e-3, "alpha": 0.9, "momentum": 0.5, "centered": True},
    "ConstantLR": {"factor": 0.5, "total_iters": 4},
    "CosineAnnealingLR": {"T_max": 5, "eta_min": 1e-4},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "ExponentialLR": {"gamma": 0.7},
    "LinearLR": {"start_factor": 0.1, "end_factor": 0.9, "total_iters": 4},
    "MultiStepLR": {"milestones": [1, 4], "gamma": 0.5},
    "PolynomialLR": {"total_iters": 7, "power": 2},
    "StepLR": {"step_size": 2, "gamma": 0.5},
}


def passed_on(stage, *kinds):
    """Losses in one process, and on DeepSpeed with a move to the next stage halfway."""
    model, plain = runs.network(), []
    optimizer = getattr(torch.optim, kinds[0])(model.parameters(), **OF_PYTORCH[kinds[0]])
    scheduler = getattr(torch.optim.lr_scheduler, kinds[1])(optimizer, **OF_PYTORCH[kinds[1]])
    for images, labels in map(runs.batch, range(7)):
        (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        plain.append(loss.item())
    named = zip(PASSED_ON, kinds, strict=True)
    config = runs.SGD | {part: {"type": kind, "params": OF_PYTORCH[kind]} for part, kind in named}
    early, state = runs.run("deepspeed", runs.at(stage % 4, config), 3)
    late, _ = runs.run("deepspeed", runs.at((stage + 1) % 4, config), 7, state=state)
    return torch.cat([early, late]), torch.tensor(plain)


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
    pairs = zip(itertools.cycle(PASSED_ON["optimizer"]), PASSED_ON["scheduler"])
    passed = {kinds: passed_on(stage, *kinds) for stage, kinds in enumerate(pairs)}
    found = {"curves": curves, "keys": keys, "schedulers": schedulers, "losses": losses}
    return found | {"sum": sums, "passed on": passed}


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


def test_pytorchs_optimizers_and_schedulers_train_and_resume_on_the_library(library):
    assert {kind for kinds in library["passed on"] for kind in kinds} == OF_PYTORCH.keys()
    for kinds, (ours, plain) in library["passed on"].items():
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5, msg=f"{kinds} {ours - plain}")


def test_the_torch_engine_names_the_engine_that_has_them():
    config = resolve_config({"train_batch_size": 1, "optimizer": {"type": "rmsprop"}}, 1)
    with pytest.raises(ConfigError, match="lacks RMSprop: use --engine deepspeed"):
        config.check_engine("torch")


def test_summed_gradients_reach_the_library(library):
    torch.testing.assert_close(*library["sum"])
