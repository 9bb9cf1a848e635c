"""The engine on real ranks, against one plain process."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from everyrank import launch
from everyrank.cifar import ConfigError, Split, initialize, normalize
from everyrank.cifar._train import confusion_matrix
from everyrank.cifar.recipes.lenet import Recipe

UPDATES, BATCH, LIMIT = 7, 12, 0.05
CONFIG = {
    "train_batch_size": BATCH,
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 0.01, "betas": [0.8, 0.999], "weight_decay": 0.1},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
    "gradient_clipping": LIMIT,
}
SGD = {"train_batch_size": BATCH, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def batches():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(UPDATES, BATCH, 5, generator=generator, dtype=torch.float64)
    return zip(x, torch.randint(3, (UPDATES, BATCH), generator=generator), strict=True)


def plain_adam():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.999), weight_decay=0.1)
    for step, (x, y) in enumerate(batches()):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, math.log(max(step, 1), 4))
        F.cross_entropy(model(x), y).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def plain_sgd():
    """Adam and clipping both hide a gradient of the wrong size. This doesn't."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_engine(config):
    # A seed for each rank: the engine must start them all from rank 0's weights.
    engine, *_ = initialize(model=network(seed=dist.get_rank()), config=config)
    shape = (dist.get_world_size(), engine.gradient_accumulation_steps(), -1)
    for batch in batches():
        mine = [t.unflatten(0, shape)[dist.get_rank()].to(engine.device) for t in batch]
        for x, y in zip(*mine, strict=True):
            engine.backward(F.cross_entropy(engine(x), y))
            engine.step()
    assert engine.global_steps == UPDATES
    return engine.module.state_dict()


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 2), (2, 1), (2, 3), (3, 2)])
def test_the_engine_equals_one_plain_process(ranks, accumulation):
    configs = [
        config | {"gradient_accumulation_steps": accumulation}
        for config in (CONFIG, SGD | {"gradient_clipping": 0})
    ]
    for weights in launch(lambda: list(map(with_engine, configs)), world_size=ranks):
        torch.testing.assert_close(weights, [plain_adam(), plain_sgd()], rtol=0, atol=1e-10)


def test_gradients_are_averaged_only_on_the_last_micro_batch():
    def gradients():
        model = nn.Linear(1, 1, bias=False)
        engine, *_ = initialize(model=model, config=SGD | {"gradient_accumulation_steps": 2})
        seen = []
        for _ in range(2):
            x = torch.tensor([2.0 + 4 * dist.get_rank()], device=engine.device)
            engine.backward(engine(x).sum())
            seen.append(model.weight.grad.item())
            engine.step()
        return seen

    assert launch(gradients) == [[1, 4], [3, 4]]


def test_half_precision_trains_on_float32_inputs():
    def train(section):
        keys = {section: {"enabled": True}}
        engine, *_ = initialize(model=network().float(), config=SGD | keys)
        x, y = (tensor.to(engine.device) for tensor in next(batches()))
        losses = []
        for _ in range(20):
            logits = engine(x.float())
            losses.append(engine.backward(F.cross_entropy(logits.float(), y)).item())
            engine.step()
        return logits.dtype, losses[-1] < losses[0] - 0.05

    results = launch(lambda: [train("bf16"), train("fp16")])
    assert results == [[(torch.bfloat16, True), (torch.float16, True)]] * 2


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    def overflow():
        keys = {"fp16": {"enabled": True, "initial_scale_power": 4}}
        engine, _, _, scheduler = initialize(model=network().float(), config=CONFIG | keys)
        engine.optimizer.param_groups[0]["lr"] = 0.1
        output = engine(torch.ones(5, device=engine.device)).float().sum()
        engine.backward(output * (1e9 if dist.get_rank() == 1 else 1))
        engine.step()
        return engine.module.state_dict(), engine.skipped_steps, scheduler.last_epoch

    for weights, skipped, schedule in launch(overflow):
        torch.testing.assert_close(weights, network().float().state_dict(), rtol=0, atol=0)
        assert (skipped, schedule) == (1, 0)


def test_initialize_with_args_an_optimizer_and_training_data(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text("train_batch_size: 4\noptimizer: {type: 'Adam'}")

    def shares():
        model = network()
        own = torch.optim.SGD(model.parameters())
        args, data = SimpleNamespace(deepspeed_config=path), TensorDataset(torch.arange(8))
        engine, optimizer, loader, scheduler = initialize(args, model, own, training_data=data)
        assert optimizer is own and scheduler is None
        assert list(engine.state_dict()) == [f"module.{name}" for name in model.state_dict()]
        return torch.stack([x for (x,) in loader])

    first, second = launch(shares)
    assert first.shape == second.shape == (2, 2)
    assert sorted(torch.cat([first, second]).flatten().tolist()) == list(range(8))
    assert capsys.readouterr().out.count("(one was passed to initialize): optimizer") == 1


def test_initialize_explains_a_wrong_call():
    with pytest.raises(TypeError, match="needs model="):
        initialize(network(), config=SGD)
    with pytest.raises(ConfigError, match="exactly one of"):
        initialize(model=network())
    with pytest.raises(ConfigError, match='"torch" or "deepspeed", not \'fsdp\''):
        initialize(model=network(), config=SGD, engine="fsdp")


def test_evaluation_is_exact_on_uneven_and_empty_shares():
    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 10))
    corners = torch.randint(256, (1501, 3, 2, 2), dtype=torch.uint8)
    images = corners.repeat_interleave(16, dim=2).repeat_interleave(16, dim=3)
    labels = torch.randint(10, (1501,))
    sizes = (1501, 7, 2)  # 1,501 gives rank 0 a second batch; 2 leaves rank 2 nothing

    def score():
        engine, *_ = initialize(model=model, config=SGD)
        model[2].running_mean += dist.get_rank()  # as training leaves them: one for each rank
        counts = [confusion_matrix(engine, Split(images[:n], labels[:n]), Recipe()) for n in sizes]
        assert engine.training
        return counts

    results = launch(score, world_size=3, device="cpu")
    guesses = model.eval()(normalize(images)).argmax(dim=1)
    for index, size in enumerate(sizes):
        expected = torch.zeros(10, 10, dtype=torch.int64)
        for label, guess in zip(labels[:size].tolist(), guesses.tolist(), strict=False):
            expected[label, guess] += 1
        assert all(torch.equal(counts[index], expected) for counts in results)
