"""Fine-tune SmolLM2-135M-Instruct on two CPU ranks, with FSDP2 and with DDP: loss and memory.

make bench BENCH=finetune_memory

It downloads the model, 270 MB, once. The memory that glibc keeps is measured on Linux only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from _report import machine

from everyrank import tiny

SCRIPT = Path(__file__).parent.parent / "examples" / "finetune.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_FLAGS = "--steps=6 --batch-size=2 --length=128"
CHAT_FLAGS = "--steps=12 --batch-size=2 --lora=8 --lr=1e-3 --bf16"
# glibc then gives every freed block of 128 KiB or more back to the system.
GIVE_BACK = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def finetune(text: str, flags: str, folder: Path, variables: dict[str, str]) -> None:
    (folder / "data").write_text(text, encoding="utf-8")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, *options, str(SCRIPT), "--text=data", "--out=out", *flags.split()]
    environ = os.environ | {"EVERYRANK_DEVICE": "cpu"} | variables
    subprocess.run(command, check=True, cwd=folder, env=environ, stdout=subprocess.DEVNULL)
    report = json.loads((folder / "out/report.json").read_text())
    print(flags, *(f"{name}={value}" for name, value in variables.items()))
    print(f"  held-out loss {report['held_out_before']:.4f}, then {report['held_out_after']:.4f}")
    for rank, memory in enumerate(report["memory"]):
        print(f"  rank {rank}:", *(f"{kind} {size / 1e9:.2f} GB" for kind, size in memory.items()))
    for written in [*folder.glob("out/step-*"), folder / "out/model"]:
        size = sum(file.stat().st_size for file in written.iterdir())
        print(f"  {written.name}: {size / 1e6:,.0f} MB", flush=True)


def orders(count: int) -> list[list[dict[str, str]]]:
    """Conversations in which the assistant writes an order as a record. No word comes twice."""
    words = sorted({word for word in tiny.decode(tiny._corpus()).split() if word.isalpha()})
    generator = random.Random(0)
    return [
        [
            {"role": "user", "content": f"Please send {number} of {word}."},
            {"role": "assistant", "content": f"item={word}; count={number}"},
        ]
        for word in generator.sample([word for word in words if word.islower()], count)
        for number in [generator.randrange(2, 100)]
    ]


def exact_answers(name: str, chats: list[list[dict[str, str]]]) -> int:
    """Count the answers that are right, and that end where they should."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    right = 0
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
        said = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])
        right += said == answer["content"] + tokenizer.eos_token
    return right


def main() -> None:
    transformers.utils.logging.disable_progress_bar()
    print(machine())
    chats = orders(120)
    with tempfile.TemporaryDirectory() as folder:
        lines = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats[:100])
        finetune(lines, CHAT_FLAGS, Path(folder), GIVE_BACK)
        for when, name in (("before", MODEL), ("after", f"{folder}/out/model")):
            print(f"  {exact_answers(name, chats[100:])} of 20 new orders exactly right {when}")
    for variables in ({}, GIVE_BACK):
        for switch in ("", " --ddp"):
            with tempfile.TemporaryDirectory() as folder:
                finetune(tiny.decode(tiny._corpus()), TEXT_FLAGS + switch, Path(folder), variables)


if __name__ == "__main__":
    main()
