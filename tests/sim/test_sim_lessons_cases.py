"""What running every notebook on the simulator doesn't show about the lessons and the examples."""

import json
import random

import pytest
import torch

from everyrank._base.lessons import ROOT, find_lesson

pytestmark = pytest.mark.sim

LIKE_MPS = {"SIM_DEVICES": "1", "SIM_NO_BACKEND": "1"}


@pytest.fixture
def run(on_sim, tmp_path):
    def run(*arguments, **variables):
        usual = {"EVERYRANK_CIFAR10": "generated", "EVERYRANK_FIGURES": str(tmp_path)}
        done = on_sim(*arguments, timeout=400, **usual, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.mark.parametrize(("asked", "expected"), [("", "sim:0"), ("cpu", "cpu")])
def test_a_setup_by_hand_stays_on_the_cpu_if_asked(run, asked, expected):
    command = "torchrun --standalone --nproc-per-node 1 examples/hello_ddp.py"
    code = f"from everyrank import examples; print(examples.run({command!r}))"
    done = run("-c", code, EVERYRANK_DEVICE=asked)
    assert f"on {expected} " in done.stdout


def test_real_deepspeed_says_why_it_uses_the_cpu(run):
    done = run(find_lesson("real_deepspeed").script)
    assert "DeepSpeed runs on the CPU, because it doesn't support sim devices." in done.stdout


def test_fault_tolerance_holds_when_launch_shares_a_device_and_its_job_cannot(run):
    done = run(find_lesson("fault_tolerance").script, SIM_DEVICES="1", EVERYRANK_SHARE_DEVICES="1")
    assert "exactly the unbroken run's weights" in done.stdout
    assert "Ranks share a device" in done.stderr and "complete, on cpu" in done.stdout


def test_multi_nodes_lone_rank_does_without_a_device_that_has_no_backend(run):
    done = run(find_lesson("multi_node").script, **LIKE_MPS)
    assert "no backend for collectives on sim" in done.stderr


def test_finetune_trains_one_rank_on_a_device_that_has_no_backend(run, tmp_path):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate("abcdefgh")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model, text = tmp_path / "model", tmp_path / "text.txt"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    text.write_text(" ".join(random.Random(0).choices("abc", k=200)))

    def finetune(name, steps, **variables):
        flags = [f"--model={model}", f"--text={text}", f"--out={tmp_path / name}", "--lr=0.01"]
        flags += ["--batch-size=2", "--length=8", f"--steps={steps}"]
        done = run(ROOT / "examples/finetune.py", *flags, **LIKE_MPS, **variables)
        return done, json.loads((tmp_path / name / "report.json").read_text())

    done, on_cpu = finetune("default", 4)
    assert "Using the CPU." in done.stderr and "no backend" in done.stderr
    assert on_cpu["held_out_after"] < on_cpu["held_out_before"] - 0.1
    for steps in (2, 4):
        done, on_device = finetune("asked", steps, EVERYRANK_DEVICE="sim")
    assert "resumed after step 2" in done.stdout and "Using the CPU" not in done.stderr
    assert on_device["losses"] == pytest.approx(on_cpu["losses"], abs=1e-4)
