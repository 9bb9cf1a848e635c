"""What a DeepSpeed config means, and what is said about one that is wrong."""

import math
import re
from pathlib import Path

import pytest
import torch

from everyrank.cifar import ConfigError
from everyrank.cifar.engine.config import resolve_config
from everyrank.cifar.engine.config_keys import KEYS
from everyrank.cifar.engine.on_deepspeed import library_config
from everyrank.cifar.engine.optim import optimizer_class
from everyrank.cifar.engine.schedules import build_scheduler

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"


def resolve(**keys):
    return resolve_config({TOTAL: 16} | keys, 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({TOTAL: 48, MICRO: 8, STEPS: 3}, (48, 8, 3)),
        ({TOTAL: 48, MICRO: 8}, (48, 8, 3)),
        ({TOTAL: 48, STEPS: 3}, (48, 8, 3)),
        ({MICRO: 8, STEPS: 3}, (48, 8, 3)),
        ({TOTAL: 48}, (48, 24, 1)),
        ({MICRO: 8}, (16, 8, 1)),
        ({TOTAL: "auto", MICRO: 8, STEPS: 3}, (48, 8, 3)),
        ({TOTAL: "auto", MICRO: "auto", STEPS: "auto"}, (16, 8, 1)),
    ],
)
def test_batch_sizes_are_derived(given, expected):
    config = resolve_config(given, 2)
    assert (config.batch_size, config.micro_batch_size, config.accumulation_steps) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {TOTAL: 32, MICRO: 8, STEPS: 1},
            f'8 x 1 x 2 = 16: set "{TOTAL}" to 16, or "{STEPS}" to 2',
        ),
        ({TOTAL: 20, MICRO: 8}, "8 x 2 = 16: use 16 or 32"),
        ({TOTAL: 15}, "the 2 ranks: use 14 or 16"),
        ({TOTAL: None, STEPS: 2}, f'needs "{TOTAL}" or "{MICRO}"'),
        *[({TOTAL: bad}, "must be a whole number") for bad in (0, -16, 16.5, "16", True, [16])],
        *[({"gradient_clipping": bad}, "must be a number") for bad in (-1, math.nan, math.inf)],
        ({"gradient_cliping": 1}, 'did you mean "gradient_clipping"'),
        ({"lr": 0.1}, 'did you mean "optimizer.params.lr"'),
        ({"fp16.enabled": True}, "nested objects"),
        ({"fp16": True}, '"fp16" must be an object'),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "choose one"),
        ({"optimizer": {"type": "Lamb"}}, '"RMSprop" (DeepSpeed would compile Lamb'),
        ({"scheduler": {"type": "StepLR"}}, 'needs a number in "scheduler.params.step_size"'),
        (
            {"optimizer": {"type": "Adagrad"}, "zero_optimization": {"cpu_offload": True}},
            "would compile an offloaded Adagrad",
        ),
        ({"scheduler": {"type": "OneCycle"}}, 'needs a number in "scheduler.params.cycle_min_lr'),
        ({"zero_optimization": {"colour": 1}}, "neither engine takes it there"),
        ({"zero_optimisation": {}}, 'did you mean "zero_optimization"'),
        ({"optimizer": {"params": {"lr": 0.1}}}, 'needs a "type"'),
        ({"optimizer": {"type": "SGD", "params": {"eps": 0.1}}}, 'but not "eps"'),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, 'needs a "momentum"'),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9, 1]}}}, "list of two numbers"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
        ({"managed_gradient_accumulation": False}, "is not supported"),
        ({"zero_optimization": {"stge": 2}}, 'did you mean "zero_optimization.stage"'),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "needs a compiler"),
        ({"tensor_parallel": {"autotp_size": 2}}, '"tensor_parallel" is not supported: it rearr'),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {}}}, "old name"),
    ],
)
def test_a_wrong_config_names_the_cause(keys, message):
    with pytest.raises(ConfigError) as raised:
        resolve(**keys)
    assert message in str(raised.value)


def test_what_deepspeed_ignores_gets_a_note():
    ignored = {"cuda_visible_devices": "0,1", "gradient_checkpointing": True, "// v1.2": ""}
    config = resolve(**ignored, optimizer={"type": "SGD", "comment": "x"})
    assert [note.split('"')[1] for note in config.notes] == [*ignored, "optimizer.comment"]
    assert config.values == resolve(optimizer={"type": "SGD"}).values


def test_old_and_generated_spellings():
    adam = {"type": "Adam", "params": {"bias_correction": True, "foreach": True}}
    config = resolve(zero_optimization=True, steps_per_print=math.inf, optimizer=adam)
    assert config.stage == 1 and config.values["steps_per_print"] > 10**12
    assert config.section("optimizer.params") == {}


def test_what_only_the_library_can_do_is_passed_to_it():
    config = resolve(gradient_allreduce_op="sum")
    config.check_engine("deepspeed")
    assert library_config(config, torch.device("cpu"), True)["gradient_allreduce_op"] == "sum"
    with pytest.raises(ConfigError, match="use --engine deepspeed"):
        config.check_engine("torch")
    resolve(gradient_allreduce_op="mean", torch_autocast={"enabled": False}).check_engine("torch")


def test_auto_is_filled_and_shown():
    schedule = dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    source = {
        TOTAL: 32,
        MICRO: "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "betas": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    config = resolve_config(source, 2, samples=3200)
    expected = {"warmup_max_lr": 0.02, "warmup_num_steps": 1000, "total_num_steps": 100}
    assert config.section("scheduler.params") == expected
    (note,) = config.notes
    for shown in (f"{MICRO} = 16", "betas = [0.8, 0.999]", "warmup_max_lr = 0.02"):
        assert shown in note


def test_null_is_the_default_and_is_said_to_be():
    config = resolve(gradient_clipping=None)
    assert config.values["gradient_clipping"] == 1.0
    assert config.notes == ('"gradient_clipping" is null, so it keeps its default',)


def test_a_size_written_as_a_float_is_an_integer():
    size = resolve(zero_optimization={"reduce_bucket_size": 5e8}).section("zero_optimization")
    assert repr(size["reduce_bucket_size"]) == "500000000"


def test_the_old_offload_key_names_its_successor():
    notes = resolve(zero_optimization={"cpu_offload": True}).notes
    assert 'its successor is "zero_optimization.offload_optimizer"' in notes[0]


def test_a_key_without_effect_is_never_ignored_in_silence():
    config = resolve(zero_optimization={"stage": 2, "overlap_comm": True})
    (note,) = config.without_effect("torch")
    assert note.startswith("without effect") and note.endswith("): zero_optimization.overlap_comm")
    assert config.without_effect("deepspeed") == []
    config = resolve(wall_clock_breakdown=True, amp={"enabled": False})
    for engine in ("torch", "deepspeed"):
        named = [note.rpartition(" ")[2] for note in config.without_effect(engine)]
        assert named == ["wall_clock_breakdown", "amp"]


def test_deepspeed_is_given_what_it_honours_and_nothing_to_compile():
    config = resolve(
        optimizer={"type": "Adam", "params": {"lr": "auto"}},
        zero_optimization={"stage": 2, "reduce_bucket_size": 5e8},
        wall_clock_breakdown=True,
    )
    given = library_config(config, torch.device("cpu"), own_optimizer=False)
    buckets = {"reduce_bucket_size": 500_000_000, "allgather_bucket_size": 50_000_000}
    assert given["zero_optimization"] == {"stage": 2} | buckets
    assert "wall_clock_breakdown" not in given
    wanted = {"lr": 1e-3, "torch_adam": True, "adam_w_mode": True, "weight_decay": 0.0}
    assert wanted.items() <= given["optimizer"]["params"].items()


def test_the_reference_page_lists_the_keys_that_both_engines_honour():
    page = (Path(__file__).parents[2] / "docs" / "cifar_config.md").read_text()
    listed = []
    for names in re.findall(r"(?m)^\| (`.+?`) \|", page.partition("## Keys")[2]):
        section, colon, names = names.rpartition(": ")
        prefix = f"{section.strip('`')}." if colon else ""
        listed += [prefix + name for name in re.findall(r"`(.+?)`", names)]
    honoured = [name for name, key in KEYS.items() if key.has_effect("torch") and not key.refused]
    assert sorted(listed) == sorted(honoured)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_comments_and_trailing_commas(tmp_path, encoding):
    text = f'{{\r\n // café\r\n "{TOTAL}": 32, # more\r\n /* and */ "{STEPS}": 4,\r\n}}'
    (path := tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert resolve_config(path, 2).micro_batch_size == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("", "must hold an object"),
        ("[16]", "must hold an object"),
        (f'{{"{TOTAL}": 16', "not a valid"),
        (f'{{"{TOTAL}": 16, "{TOTAL}": 32}}', "given twice"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    path = tmp_path / "config.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        resolve_config(path, 2)
    assert str(path) in str(raised.value)


def test_clipping_is_on_by_default_as_in_deepspeed():
    assert resolve().values["gradient_clipping"] == 1.0


@pytest.mark.parametrize(
    ("kind", "params", "expected", "decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0.0),
        ("adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, 0.1),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("SGD", {"momentum": 0.9}, torch.optim.SGD, 0.0),
    ],
)
def test_the_optimizer_is_the_one_deepspeed_builds(kind, params, expected, decay):
    config = resolve(optimizer={"type": kind, "params": params})
    chosen, options = optimizer_class(config, torch.device("cpu"))
    optimizer = chosen([torch.zeros(1)], **options)
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (expected, decay)


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {}, [0, 0, 1, math.log2(3), 2, 2, 2, 2]),
        ("WarmupLR", {"warmup_type": "linear"}, [0, 0, 0.5, 1, 1.5, 2, 2, 2]),
        (
            "WarmupDecayLR",
            {"warmup_type": "linear", "warmup_min_lr": 1, "warmup_max_lr": 5, "total_num_steps": 6},
            [1, 1, 2, 3, 4, 5, 3, 1, 1],
        ),
    ],
)
def test_the_rate_of_each_update(kind, params, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    config = resolve(scheduler={"type": kind, "params": {"warmup_num_steps": 4} | params})
    scheduler, rates = build_scheduler(config, optimizer), []
    for _ in expected:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(expected)
    for updates, rate in enumerate(expected):
        scheduler.seek(updates)
        assert [optimizer.param_groups[0]["lr"]] == scheduler.get_last_lr() == [pytest.approx(rate)]
