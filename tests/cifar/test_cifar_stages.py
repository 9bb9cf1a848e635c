"""Every ZeRO stage of both engines, against one plain process and against each other."""

import functools

import engine_runs as runs
import pytest
import torch
from engine_runs import ADAM, CLIPPED_SGD, MIXTURES, SGD, STAGES, STEPS, at
from torch.testing import assert_close

from everyrank import launch
from everyrank.cifar import LeNet, initialize
from everyrank.cifar.recipes.lenet import MoENet, MoEOptions

TOLERANCE = 1e-5  # docs/cifar_config.md states it
both_engines = pytest.mark.parametrize("name", ["torch", "deepspeed"])
each_size = pytest.mark.parametrize("ranks", [1, 2, 4])
plain = functools.cache(lambda kind, steps: runs.plain({"adam": ADAM, "sgd": SGD}[kind], steps))


@functools.cache
def results(name, ranks):
    """Rank 0's results. Each engine resumes from a state that the other, or another stage, made."""
    if (name, ranks) == ("torch", 2):
        foreign = results("deepspeed", 2)["fp32", 3][1]
    else:
        foreign = launch(runs.run, "torch", at(1, ADAM), 8, world_size=2)[0][1]
    every_rank = launch(runs.everything, name, foreign, world_size=ranks)
    for other in every_rank[1:]:
        for stage in STAGES:
            assert_same_state(other["adam", stage][1], every_rank[0]["adam", stage][1], 0)
    return every_rank[0]


def assert_same_state(actual, expected, tolerance):
    def tensors(state):
        return {"model": state["model"], "moments": state["optimizer"]["state"]}

    assert_close(tensors(actual), tensors(expected), rtol=0, atol=tolerance)
    for key in ("global_steps", "skipped_steps", "loss_scale"):
        assert actual[key] == expected[key]


def gap(actual, expected):
    return max((actual[name] - expected[name]).abs().max().item() for name in expected)


@each_size
@both_engines
def test_every_stage_follows_one_plain_process(name, ranks):
    losses, weights, norms = plain("adam", STEPS)
    assert min(norms) < runs.LIMIT < max(norms), "some steps must be clipped, and some not"
    assert gap(weights, runs.network().state_dict()) > 1000 * TOLERANCE
    for stage in STAGES:
        actual, state = results(name, ranks)["adam", stage]
        print(name, ranks, stage, (actual - losses).abs().max(), gap(state["model"], weights))
        assert_close([actual, state["model"]], [losses, weights], rtol=0, atol=TOLERANCE)
        assert_same_state(state, results("torch", 1)["adam", 0][1], TOLERANCE)
        sgd = results(name, ranks)["sgd", stage][1]["model"]
        assert_close(sgd, plain("sgd", 2)[1], rtol=0, atol=1e-6)


@each_size
@both_engines
def test_a_run_moves_to_other_ranks_stages_and_engines(name, ranks):
    for stage in STAGES:
        state = results(name, ranks)["moved", stage][1]
        assert_close(state["model"], plain("adam", 10)[1], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("kind", ["fp32", "bf16", "fp16", "resumed experts"])
@both_engines
def test_a_resumed_run_ends_with_the_very_same_state(name, kind):
    for stage in STAGES[: 3 if (name, kind) == ("deepspeed", "resumed experts") else 4]:
        _, unbroken, resumed = results(name, 2)[kind, stage]
        assert_same_state(resumed, unbroken, 0)
        assert {weight.dtype for weight in resumed["model"].values()} == {torch.float32}
        if kind == "fp16":
            assert 0 < resumed["skipped_steps"] < resumed["global_steps"] - 1


@both_engines
def test_half_precision_is_near_float32_but_not_it(name):
    for stage in STAGES:
        losses = results(name, 2)["bf16", stage][0]
        assert 1e-5 < (losses - plain("adam", 8)[0]).abs().max() < 0.01
        weights = results(name, 2)["sgd in fp16", stage][1]["model"]
        assert 1e-7 < gap(weights, plain("sgd", 3)[1]) < 2e-4


@both_engines
def test_an_overflow_on_one_rank_moves_the_scale_by_deepspeeds_rule(name):
    for stage in STAGES:
        seen = results(name, 2)["overflow", stage]  # of the steps "x.xx...x.x"
        assert seen == results("deepspeed", 2)["overflow", stage % 2 + 2]
        consecutive = [16, 16, 16, 8, 8, 8, 16, 16, 16, 16]
        expected = consecutive if stage % 2 else [16, 16, 8, 4, 4, 4, 8, 8, 8, 4]
        assert [scale["scale"] for scale, _, _ in seen] == expected
        assert seen[-1][1] == 5


@both_engines
def test_an_engine_starts_in_a_second_process_group(name):
    assert_close(results(name, 2)["new world"][1]["model"], plain("sgd", 3)[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("label", MIXTURES)
def test_experts_train_as_deepspeeds_do(label):
    """On 4 ranks, so that experts are both divided and copied."""
    losses, reference = results("deepspeed", 4)[label, 0]
    for name in ("torch", "deepspeed"):
        for stage in STAGES:
            if found := results(name, 4).get((label, stage)):
                assert_close(found[0], losses, rtol=0, atol=1e-6)
                assert_same_state(found[1], reference, 1e-6)
    options = MoEOptions(**vars(MIXTURES[label]) | {"ep_world_size": 1})
    model = MoENet(options, "torch")
    model.load_state_dict(reference["model"])
    experts = [expert.weight for expert in model.mixtures[-1].experts.children()]
    assert not torch.equal(experts[0], experts[-1])


def test_dividing_the_experts_changes_nothing():
    def train(ranks, stage):
        options = MoEOptions(ranks, (4,), top_k=2)
        return runs.run("torch", at(stage, CLIPPED_SGD | {"gradient_clipping": 0.01}), 2, options)

    whole, divided = launch(lambda: [train(1, 0)[1], train(2, 3)[1]])[0]
    assert_same_state(divided, whole, 1e-8)


@pytest.mark.slow
@each_size
@both_engines
def test_lenet_follows_one_plain_process(name, ranks):
    config = ADAM | {"optimizer": {"type": "Adam", "params": {"lr": 1e-3, "weight_decay": 0.1}}}

    def lenet():
        torch.manual_seed(0)
        return LeNet()

    def train(stage):
        engine, *_ = initialize(model=lenet(), config=at(stage, config), engine=name)
        return runs.advance(engine, STEPS), engine._gather_state()["model"]

    losses, weights, _ = runs.plain(config, STEPS, lenet())
    for actual, trained in launch(lambda: list(map(train, STAGES)), world_size=ranks)[0]:
        print(name, ranks, (actual - losses).abs().max(), gap(trained, weights))
        assert_close(actual, losses, rtol=0, atol=1e-3)
