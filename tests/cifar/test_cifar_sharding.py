"""What the torch engine holds, sends and waits for, and what it says when it is misused."""

import importlib.util

import engine_runs as runs
import pytest
import torch
from engine_runs import ADAM, MIXTURES, PRECISIONS, SGD, STAGES, at
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._python_dispatch import TorchDispatchMode

from everyrank import launch, record
from everyrank.cifar import ConfigError, initialize
from everyrank.cifar.engine.on_deepspeed import require_deepspeed
from everyrank.cifar.recipes.lenet import MoENet, MoEOptions


def test_each_stage_shards_one_thing_more():
    def size(tensors):
        return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)

    def held(stage):
        engine = runs.start("torch", at(stage, ADAM))
        runs.advance(engine, 1)
        engine.backward(engine(runs.batch(0)[0].to(engine.device)).sum())
        state = getattr(engine.optimizer, "optim", engine.optimizer).state
        return (
            size(entry["exp_avg"] for entry in state.values()),
            size(p.grad for p in engine.optimizer.param_groups[0]["params"]),
            size(engine.module.parameters()),
        )

    copies = torch.tensor(launch(lambda: list(map(held, STAGES)))).sum(0)
    copies = copies / size(runs.network().parameters())
    assert copies.tolist() == [[2, 2, 2], [1, 2, 2], [1, 1, 2], [1, 1, 1]]


def test_a_step_does_not_make_the_host_wait():
    def reads(stage, precision):
        class Count(TorchDispatchMode):
            count = 0

            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                waits = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
                self.count += operation.overloadpacket in waits
                return operation(*args, **kwargs or {})

        config = at(stage, ADAM | PRECISIONS[precision] | {"gradient_accumulation_steps": 1})
        engine = runs.start("torch", config, MIXTURES["top-1" if stage % 2 else "top-2"])
        runs.advance(engine, 2)  # DDP reads its buckets back once, at the second step
        images = runs.batch(0)[0].to(engine.device)
        with Count() as mode:
            engine.backward(engine(images).float().mean())
            engine.step()
        return mode.count

    cases = [(0, "fp32"), (1, "bf16"), (3, "fp32"), (0, "fp16"), (2, "fp16")]
    # In float16 the one read is of the step before, which the device has long finished.
    assert launch(lambda: [reads(*case) for case in cases]) == [[0, 0, 0, 1, 1]] * 2


def test_tokens_travel_to_their_experts():
    def step():
        engine = runs.start("torch", SGD, MoEOptions(2, (4,)))
        engine.backward(engine(runs.batch(0)[0].to(engine.device)).sum())
        return [name for name, _ in engine.module.mixtures[0].experts.named_children()]

    with record() as timeline:
        assert launch(step) == [["0", "1"], ["2", "3"]]
    exchanges = [e for e in timeline.collectives(rank=0) if "all_to_all" in e.name]
    assert len(exchanges) == 4  # there and back, forward and backward


def test_each_flag_changes_the_routing():
    def output(**flags):
        torch.manual_seed(0)
        model = MoENet(MoEOptions(num_experts=(4,), **flags), "torch")
        logits = model(runs.batch(0)[0] * 20)
        assert model.auxiliary_loss().requires_grad
        return tuple(logits.flatten().tolist())

    flags = [{}, {"top_k": 2}, {"min_capacity": 16}, {"mlp_type": "residual"}]
    flags += [{"noisy_gate_policy": policy} for policy in ("RSample", "Jitter")]
    assert len({output(**each) for each in flags}) == len(flags)
    assert output(noisy_gate_policy="None") == output()


@pytest.mark.ranks(2)
def test_an_optimizer_and_schedule_of_ones_own_resume(device):
    def start():
        model = runs.network().to(device)
        optimizer = torch.optim.RMSprop(model.parameters(), momentum=0.5)
        return initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=LambdaLR(optimizer, lambda step: 1 / (1 + step)),
            config={"train_batch_size": runs.BATCH},
        )[0]

    unbroken, resumed = start(), start()
    runs.advance(unbroken, 2)
    resumed._restore_state(runs.saved(unbroken))
    assert torch.equal(runs.advance(unbroken, 5), runs.advance(resumed, 5))


@pytest.mark.ranks(2)
def test_parameter_groups_survive_sharding():
    def train(stage):
        model = runs.network()
        groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[3].weight}]
        engine, *_ = initialize(model=model, model_parameters=groups, config=at(stage, SGD))
        runs.advance(engine, 2)
        trained, start = engine._gather_state()["model"], runs.network().state_dict()
        return [name for name in start if not torch.equal(trained[name], start[name])]

    assert list(map(train, STAGES)) == [["3.weight"]] * 4


@pytest.mark.ranks(1)
def test_misuse_is_explained_and_changes_nothing():
    engine = runs.start("torch", SGD)
    before = engine._gather_state()
    other = runs.run("torch", ADAM, 1)[1]
    experts = runs.start("torch", SGD, MoEOptions())._gather_state()
    for state, message in [
        (other, "is of Adam, and this run uses SGD"),
        (experts, 'another model: "0.bias" is absent there'),
        (before | {"version": 2}, "has version 2"),
    ]:
        with pytest.raises(ConfigError, match=message):
            engine._restore_state(state)
    torch.testing.assert_close(engine._gather_state()["model"], before["model"], rtol=0, atol=0)
    engine.step()
    with pytest.raises(RuntimeError, match="1 of 2 micro-batches"):
        engine._restore_state(before)
    model = runs.network()
    own = torch.optim.SGD(model.parameters())
    with pytest.raises(ConfigError, match="shards only an optimizer that it builds"):
        initialize(model=model, optimizer=own, config=at(2, {"train_batch_size": 2}))
    with pytest.raises(ConfigError, match='no "optimizer"'):
        initialize(model=model, config={"train_batch_size": 2})
    assert engine.global_steps == 0


def test_a_missing_deepspeed_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install .*\[deepspeed\]"):
        require_deepspeed()
