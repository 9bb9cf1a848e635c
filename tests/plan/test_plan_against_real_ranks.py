"""Every layout's own lines, on four real ranks: the peak within 10%, and the bytes exact."""

import functools
import json

import cloudpickle
import pytest
import real_steps
import torch
from torch import nn

from everyrank import plan

cloudpickle.register_pickle_by_value(real_steps)

WITHOUT_TP = {"DDP", "ZeRO 1", "FSDP", "hybrid 2 x 2"}
ALL = WITHOUT_TP | {"TP 2 x FSDP 2"}
# A family, the planner's options, and the layouts that it must rehearse.
CASES = {
    "grouped queries": ("llama", {}, ALL),
    "tied weights": ("qwen3", {"precision": "float32", "optimizer": "momentum"}, ALL),
    "experts": ("mixtral", {"precision": "bfloat16"}, ALL),
    "adapters": ("gpt2", {"lora": 8}, WITHOUT_TP),
    "batch norm": (None, {"optimizer": "sgd"}, WITHOUT_TP - {"ZeRO 1"}),
}


def own_model():
    def block():
        return nn.Sequential(nn.Linear(66, 66, bias=False), nn.BatchNorm1d(66), nn.GELU())

    targets, model = torch.randn(512, 66), nn.Sequential(block(), block(), block())
    model[0].requires_grad_(False)
    return model, torch.randn(512, 66), lambda output: (output - targets).square().mean()


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    jobs = {}
    for name, (family, options, _) in CASES.items():
        make = source = own_model
        if family:
            source = tmp_path_factory.mktemp(family)
            config = real_steps.CONFIGS[family] | {"model_type": family}
            (source / "config.json").write_text(json.dumps(config))
            make = functools.partial(real_steps.from_config, family, 2, 64)
            options = options | {"batch": 2, "length": 64}
        jobs[name] = make, plan(source, devices=4, per_machine=2, memory=1, **options)
    real = real_steps.measure(jobs, ranks=4)
    return {name: list(zip(jobs[name][1].layouts, real[name], strict=True)) for name in jobs}


@pytest.mark.parametrize("case", CASES)
def test_every_layout_is_rehearsed_with_and_without_checkpointing(compared, case):
    found = sorted((layout.name, layout.checkpointing) for layout, _ in compared[case])
    assert found == sorted((name, again) for name in CASES[case][2] for again in (False, True))


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_within_a_tenth_of_the_real_one(compared, case):
    ratios = {(x.name, x.checkpointing): x.peak_bytes / real.peak for x, real in compared[case]}
    print(f"{case}: {min(ratios.values()):.3f} to {max(ratios.values()):.3f} of the real peak")
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.0), abs=0.1)


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_exact_on_every_rank(compared, case):
    for layout, real in compared[case]:
        assert real.bytes_by_rank == [layout.collective_bytes] * 4, layout.name


@pytest.mark.parametrize("case", CASES)
def test_the_lines_of_every_layout_train_the_same_model(compared, case):
    expected = next(real.losses for layout, real in compared[case] if layout.name == "DDP")
    progress = expected[0] - expected[-1]
    assert progress > 0
    for layout, real in compared[case]:
        assert real.losses == pytest.approx(expected, abs=0.1 * progress), layout.name
