"""Make the stopped runs that test_released_formats.py resumes.

trainer.tar.xz and finetune.tar.xz were written by release 0.1.0, on two CPU ranks with PyTorch
2.14.1. Each holds a run that stopped early, and expected.json, the report of that same release
after it had resumed the run. The images are hashes, and the language model has random weights.

    PYTHONPATH=RELEASE python tests/release/released_runs.py

Never replace them with what later code writes: a new format gets archives of its own.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import psutil

from everyrank._base.lessons import ROOT

HERE = Path(__file__).parent
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


def python(folder, *words):
    loopback = next(
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.address == "127.0.0.1" for entry in entries)
    )
    env = os.environ | {
        "EVERYRANK_CACHE": str(folder / "cache"),
        "EVERYRANK_DEVICE": "cpu",
        "GLOO_SOCKET_IFNAME": loopback,
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train(folder, steps):
    """Run the trainer's default recipe, at five steps an epoch. Return its output and report."""
    (folder / "data").mkdir(exist_ok=True)
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        images = (hashlib.shake_128(f"{name} {n}".encode()).digest(3072) for n in range(16))
        records = (bytes([n % 3]) + image for n, image in enumerate(images))
        (folder / "data" / f"{name}.bin").write_bytes(b"".join(records))
    flags = (
        "--data data --nproc 2 --batch-size 16 --epochs 3 --checkpoint-dir run --report out.json"
    )
    output = python(folder, "-m", "everyrank.cifar", *flags.split(), f"--max-steps={steps}")
    return output, json.loads((folder / "out.json").read_text())


def finetune(folder, steps, launcher=""):
    """Run examples/finetune.py, and return its output and report."""
    flags = "--text text.txt --model model --out run --batch-size 4 --length 8 --lr 0.02"
    script = ROOT / "examples/finetune.py"
    output = python(folder, *launcher.split(), script, *flags.split(), f"--steps={steps}")
    return output, json.loads((folder / "run/report.json").read_text())


def build_language_model(folder):
    import tokenizers
    import torch
    import transformers

    words = ["every", "rank", "adds", "its", "own", "gradient", "and", "waits"]
    (folder / "text.txt").write_text(" ".join(words[(n + n // 7) % 8] for n in range(200)))
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "and"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        folder / "model"
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def pack(name, folder, paths, resume):
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(folder / path, path, filter=anonymous)
        (folder / "expected.json").write_text(json.dumps(resume()[1]))
        archive.add(folder / "expected.json", "expected.json", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        train(folder, 7)
        pack("trainer", folder, ["run/checkpoint.pt"], lambda: train(folder, 12))
        shutil.rmtree(folder / "run")
        build_language_model(folder)
        finetune(folder, 3, TORCHRUN)
        kept = ["text.txt", "model", "run/run.json", "run/step-3"]
        pack("finetune", folder, kept, lambda: finetune(folder, 7, TORCHRUN))
