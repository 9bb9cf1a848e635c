"""Training runs that the tests of both engines share. Most functions here run in the ranks."""

import io
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from everyrank import init_distributed
from everyrank.cifar import initialize
from everyrank.cifar.recipes.lenet import MoENet, MoEOptions

STEPS, BATCH, LIMIT, WARMUP = 50, 16, 1.6, 10
STAGES = (0, 1, 2, 3)
ADAM = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 2,
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 0.01, "betas": [0.8, 0.999], "weight_decay": 0.1},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": WARMUP}},
    "gradient_clipping": LIMIT,
}
# Adam and clipping both hide a gradient of the wrong size. This doesn't.
SGD = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.5}},
    "gradient_clipping": 0,
}
CLIPPED_SGD = SGD | {"gradient_clipping": 0.1}
# A scale that overflows at first and a short window, so that it both falls and rises.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2}}
PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}, "fp16": FP16}
MIXTURES = {
    "top-1": MoEOptions(2, (4,), noisy_gate_policy="RSample", param_group=True),
    "top-2": MoEOptions(2, (2, 4), "residual", top_k=2, noisy_gate_policy="Jitter"),
    "roomy": MoEOptions(1, (4,), min_capacity=9),
}


def at(stage, config):
    return config | {"zero_optimization": {"stage": stage}}


def network(seed=0):
    """Small, for speed, with sizes that neither 2 nor 4 ranks divide."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 5, 8, stride=8), nn.Tanh(), nn.Flatten(), nn.Linear(80, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(3, (BATCH,), generator=generator)
    images = torch.randn(BATCH, 3, 32, 32, generator=generator)
    return images + 0.05 * F.one_hot(labels, 3)[:, :, None, None], labels


def plain(config, steps, model=None):
    """One process, with no part of any engine. Returns losses, weights and gradient norms."""
    model = network() if model is None else model
    adam = config["optimizer"]["type"] == "Adam"
    kind = torch.optim.AdamW if adam else torch.optim.SGD
    optimizer = kind(model.parameters(), **config["optimizer"]["params"])
    peak, losses, norms = optimizer.defaults["lr"], [], []
    for step in range(steps):
        if adam:
            optimizer.param_groups[0]["lr"] = peak * min(1, math.log(max(step, 1), WARMUP))
        images, labels = batch(step)
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        limit = config["gradient_clipping"] or math.inf
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), model.state_dict(), norms


def start(name, config, mixture=None):
    if mixture is None:
        # A seed for each rank: the engine must start them all from rank 0's weights.
        model = network(dist.get_rank())
    else:
        torch.manual_seed(0)
        model = MoENet(mixture, name)
    return initialize(model=model, config=config, engine=name)[0]


def advance(engine, until):
    """Train up to optimizer step ``until``, and return each step's mean loss over all ranks."""
    shape = (engine.gradient_accumulation_steps(), dist.get_world_size(), -1)
    shares = []
    for step in range(engine.global_steps, until):
        mine = [t.unflatten(0, shape)[:, dist.get_rank()].to(engine.device) for t in batch(step)]
        for images, labels in zip(*mine, strict=True):
            loss = F.cross_entropy(engine(images).float(), labels)
            if isinstance(engine.module, MoENet):
                loss = loss + engine.module.auxiliary_loss()
            shares.append(engine.backward(loss).detach())
            engine.step()
    losses = torch.stack(shares).view(-1, shape[0]).sum(1)
    dist.all_reduce(losses)
    return losses.cpu() / dist.get_world_size()


def saved(engine):
    """The engine's state, after a trip through a file."""
    torch.save(engine._gather_state(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(name, config, steps, mixture=None, state=None):
    engine = start(name, config, mixture)
    if state is not None:
        engine._restore_state(state)
    return advance(engine, steps), saved(engine)


def again_in_a_new_world(name):
    """Under torchrun, each launch replaces the process group but keeps the process."""
    dist.destroy_process_group()
    init_distributed()
    return run(name, at(1, SGD), 3)


def interrupted(name, config, pause, steps, mixture=None):
    """The losses and last state of an unbroken run, and the last state of a resumed one."""
    engine = start(name, config, mixture)
    losses = advance(engine, pause)
    with torch.no_grad():  # An evaluation leaves gathered parameters behind at some stages.
        engine.eval()(batch(0)[0].to(engine.device))
    state = saved(engine.train())
    losses = torch.cat([losses, advance(engine, steps)])
    return losses, saved(engine), run(name, config, steps, mixture, state)[1]


def overflows(name, stage, pattern, consecutive):
    """The loss scale's state and the learning rate after each step; "x" overflows on one rank."""
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2, "min_loss_scale": 2}
    config = ADAM | {"fp16": fp16 | {"consecutive_hysteresis": consecutive}}
    engine = start(name, at(stage, config | {"gradient_accumulation_steps": 1}))
    seen, state = [], engine._gather_state()
    for mark in pattern:
        before = state["model"]
        loss = engine(batch(0)[0].to(engine.device)).float().mean()
        engine.backward(loss * (1e9 if mark == "x" and dist.get_rank() == 1 else 1))
        engine.step()
        state = engine._gather_state()
        if mark == "x":
            torch.testing.assert_close(state["model"], before, rtol=0, atol=0)
        seen.append((state["loss_scale"], state["skipped_steps"], round(engine.get_lr()[0], 9)))
    return seen


def everything(name, foreign_state):
    """All that is asked of one engine on these ranks, since importing DeepSpeed takes seconds."""
    ranks, results = dist.get_world_size(), {}
    for stage in STAGES:
        results["adam", stage] = run(name, at(stage, ADAM), STEPS)
        results["sgd", stage] = run(name, at(stage, SGD), 2)
        results["moved", stage] = run(name, at(stage, ADAM), 10, state=foreign_state)
        experts_work = stage < 3 or name == "torch"
        if ranks == 2:
            for precision, keys in PRECISIONS.items():
                results[precision, stage] = interrupted(name, at(stage, ADAM | keys), 5, 8)
            static = {"fp16": {"enabled": True, "loss_scale": 128}}
            results["sgd in fp16", stage] = run(name, at(stage, SGD | static), 3)
            results["overflow", stage] = overflows(name, stage, "x.xx...x.x", stage % 2 == 1)
        if ranks == 2 and experts_work:
            mixture = MIXTURES[("top-1", "roomy", "top-2", "top-2")[stage]]
            config = at(stage, ADAM | PRECISIONS[("fp32", "bf16", "fp32", "bf16")[stage]])
            results["resumed experts", stage] = interrupted(name, config, 2, 3, mixture)
        if ranks == 4 and experts_work:
            for label, mixture in MIXTURES.items():
                if stage == 0 or label == ("top-1", "top-2")[stage % 2]:
                    results[label, stage] = run(name, at(stage, CLIPPED_SGD), 2, mixture)
    if ranks == 2:
        results["new world"] = again_in_a_new_world(name)
    return results
