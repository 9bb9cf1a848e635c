"""A DeepSpeed user's ways of saving give the whole model or an error, on both engines."""

import argparse
import shutil
from pathlib import Path

import engine_runs as runs
import pytest
import torch
import torch.distributed as dist
from engine_runs import ADAM, PRECISIONS, SGD, STAGES, at
from torch import nn
from torch.testing import assert_close

from everyrank import launch
from everyrank.cifar import ConfigError, initialize
from everyrank.cifar.recipes.lenet import MoENet, MoEOptions

ADVICE = r"would not be the whole model.*save_16bit_model"


def load(*path):
    dist.barrier()
    return torch.load(Path(*path), weights_only=True)


def same(actual, expected):
    assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def state_dict_on_rank_0(name, folder):
    def check(engine, steps):
        if dist.get_rank() == 0:
            torch.save(engine.module.state_dict(), folder / "model.pt")
            assert engine.module[3].state_dict()["weight"].shape == (3, 80)
            engine.save_16bit_model(folder)
        for file in ("model.pt", "pytorch_model.bin"):
            assert_close(dict(load(folder, file)), dict(runs.plain(SGD, steps)[1]))
        dist.barrier()

    for stage in (0, 1, 2):
        engine = runs.start(name, at(stage, SGD))
        check(engine, 0)
        for steps in (1, 2):  # A call on one rank must leave the ranks in step.
            runs.advance(engine, steps)
            check(engine, steps)


def loading_a_state_dict(name, folder):
    # DeepSpeed would go back to its own float32 copy of the weights at the next step.
    for stage in STAGES if name == "torch" else ():
        engine = runs.start(name, at(stage, SGD))
        engine.module.load_state_dict(runs.network(5).state_dict())
        if stage < 3:
            same(engine.module.state_dict(), runs.network(5).state_dict())
        runs.advance(engine, 2)
        assert_close(runs.saved(engine)["model"], dict(runs.plain(SGD, 2, runs.network(5))[1]))


def stage_3(name, folder):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    engine = runs.start(name, SGD | {"zero_optimization": zero})
    runs.advance(engine, 2)
    for part in (engine, engine.module, engine.module[3]):
        with pytest.raises(RuntimeError, match=ADVICE):
            part.state_dict()
    assert engine.save_16bit_model(folder, "whole.bin")
    assert_close(dict(load(folder, "whole.bin")), dict(runs.plain(SGD, 2)[1]))
    if name == "deepspeed":
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
            same(engine.module.state_dict(), load(folder, "whole.bin"))


def sixteen_bits(name, folder):
    for stage in (2, 3):
        engine = runs.start(name, at(stage, SGD | PRECISIONS["bf16"]))
        runs.advance(engine, 1)
        engine.save_16bit_model(folder / str(stage))
        expected = {key: value.bfloat16() for key, value in runs.saved(engine)["model"].items()}
        same(load(folder, str(stage), "pytorch_model.bin"), expected)


def divided_experts(name, folder):
    engine = runs.start(name, at(2, ADAM), MoEOptions(2, (4,), top_k=2))
    runs.advance(engine, 3)
    with pytest.raises(RuntimeError, match=r"only its own experts of mixtures\.0"):
        engine.module.state_dict()
    engine.save_16bit_model(folder)
    engine.save_checkpoint(folder)
    weights = load(folder, "pytorch_model.bin")
    MoENet(MoEOptions(1, (4,), top_k=2), name).load_state_dict(weights)
    experts = [value for key, value in weights.items() if "experts" in key and value.ndim == 2]
    assert len({expert.sum().item() for expert in experts}) == 4

    undivided = runs.start(name, at(2, ADAM), MoEOptions(1, (4,), top_k=2))
    undivided.load_checkpoint(folder)
    same(undivided.module.state_dict(), weights)


def resuming(name, folder):
    client = {"epoch": 7, "args": argparse.Namespace(lr=0.1)}
    for stage in STAGES:
        engine, where = runs.start(name, at(stage, ADAM)), folder / str(stage)
        assert engine.load_checkpoint(where) == (None, None)
        runs.advance(engine, 3)
        assert engine.save_checkpoint(where, client_state=client)
        unbroken = runs.advance(engine, 6)
        engine.save_checkpoint(where, 6, save_latest=False)
        assert (where / "latest").read_text() == "global_step3"

        other = runs.start("torch", at(3 - stage, ADAM))
        for resumed in (engine, other):
            path, state = resumed.load_checkpoint(where)
            assert Path(path).parent == where / "global_step3" and state == client
            assert_close(runs.advance(resumed, 6), unbroken, rtol=0, atol=1e-5 * (resumed is other))
        engine.load_checkpoint(where, tag=6)
        assert engine.global_steps == 6


def loading_a_part(name, folder):
    config = at(2, ADAM)
    trained = runs.start(name, config)
    runs.advance(trained, 4)
    trained.save_checkpoint(folder)
    weights = runs.saved(trained)["model"]

    def loaded(**flags):
        engine = runs.start(name, config)
        engine.load_checkpoint(folder, **flags)
        same(engine.module.state_dict(), weights)
        moments = runs.saved(engine)["optimizer"]["state"]
        has_moments = any(entry["exp_avg"].any() for entry in moments.values())
        return engine, (engine.global_steps, has_moments, engine.get_lr() == trained.get_lr())

    assert loaded()[1] == (4, True, True)
    assert loaded(load_optimizer_states=False)[1] == (4, False, True)
    warm, seen = loaded(load_module_only=True)
    assert seen == (0, False, False)
    model = runs.network()
    model.load_state_dict(weights)
    assert_close(runs.advance(warm, 4), runs.plain(ADAM, 4, model)[0], rtol=0, atol=1e-5)

    rewound, seen = loaded(load_lr_scheduler_states=False)
    assert seen == (4, True, False)
    runs.advance(rewound, 7)
    rewound.save_checkpoint(folder, "rewound")
    trained.load_checkpoint(folder, "rewound")
    assert trained.get_lr() == rewound.get_lr()


def saving_within_a_step(name, folder):
    for stage in STAGES:
        engine = runs.start(name, at(stage, SGD))
        engine.optimizer.param_groups[0]["lr"] = 0.02
        images = runs.batch(0)[0]
        for micro_batch in range(4):
            engine.backward(engine(images).mean())
            engine.step()
            if micro_batch == 2:
                engine.save_checkpoint(folder)
        finished = runs.saved(engine)["model"]
        resumed = runs.start(name, at(stage, SGD))
        resumed.load_checkpoint(folder)
        assert (resumed.global_steps, resumed.get_lr()) == (1, [0.02])
        for _ in range(2):
            resumed.backward(resumed(images).mean())
            resumed.step()
        same(runs.saved(resumed)["model"], finished)


def giving_up_on_float16(name, folder):
    def steps_until_error(stage, **fp16):
        config = SGD | {"gradient_accumulation_steps": 1, "fp16": {"enabled": True} | fp16}
        engine, *_ = initialize(model=nn.Linear(2, 1), config=at(stage, config), engine=name)
        with pytest.raises(FloatingPointError, match=r"being skipped.*loss_scale"):
            for _ in range(30):
                engine.backward(engine(torch.full((8, 2), 100.0)).float().mean() * 1e4)
                engine.step()
        # The torch engine learns of an overflow during the next step.
        return engine.global_steps - (name == "torch")

    for stage in (0, 2):
        # One step of hysteresis, three that halve the scale, and one at its minimum.
        assert steps_until_error(stage, initial_scale_power=3) == 5
        assert steps_until_error(stage, loss_scale=128) == 20


CASES = [
    state_dict_on_rank_0,
    loading_a_state_dict,
    stage_3,
    sixteen_bits,
    divided_experts,
    resuming,
    loading_a_part,
    saving_within_a_step,
    giving_up_on_float16,
]


@pytest.mark.parametrize("name", ["torch", "deepspeed"])
def test_each_case(name, tmp_path):
    """They share their ranks, since importing DeepSpeed takes seconds."""

    def check():
        for case in CASES:
            (folder := tmp_path / case.__name__).mkdir(exist_ok=True)
            case(name, folder)

    launch(check, device="cpu")


def test_what_cannot_be_saved_or_loaded_is_an_error_on_every_rank(tmp_path):
    def check():
        engine = runs.start("torch", at(2, SGD))
        runs.advance(engine, 1)
        engine.save_checkpoint(tmp_path, "good")
        with pytest.raises(NotADirectoryError):
            engine.save_checkpoint(tmp_path / "latest")
        with pytest.raises(AttributeError, match="local object"):
            engine.save_checkpoint(tmp_path, "good", client_state={"f": lambda: None})
        if dist.get_rank() == 0:
            for tag in ("cut", "later", "theirs"):
                shutil.copytree(tmp_path / "good", tmp_path / tag)
            (cut := tmp_path / "cut/engine.pt").write_bytes(cut.read_bytes()[:-100])
            torch.save({"format_version": 2}, tmp_path / "later/engine.pt")
            (tmp_path / "theirs/engine.pt").rename(tmp_path / "theirs/mp_rank_00_model_states.pt")
        runs.advance(engine, 2)
        before = runs.saved(engine)["model"]
        for tag, error, message in [
            ("absent", FileNotFoundError, "absent"),
            ("cut", ConfigError, "is damaged"),
            ("later", ConfigError, "format version 2"),
            ("theirs", ConfigError, "written by DeepSpeed itself"),
        ]:
            with pytest.raises(error, match=message):
                engine.load_checkpoint(tmp_path, tag)
        same(engine.module.state_dict(), before)

        longer = nn.Sequential(*runs.network(), nn.Linear(3, 3))
        other, *_ = initialize(model=longer, config=at(2, SGD))
        with pytest.raises(ConfigError, match=r'another model: "4\.bias" is absent there'):
            other.load_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
        assert_close(other.module.state_dict()["3.bias"], runs.plain(SGD, 1)[1]["3.bias"])

    launch(check, device="cpu")
