"""A small Llama in a framework: with_frameworks.py (plain | accelerate | trainer | lightning)."""

import os
import sys

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

on = set(sys.argv[1:]).__contains__
BATCH = 8 if on("fixed_batch") else 8 // int(os.environ["WORLD_SIZE"])
set_seed(0)
ROWS = [torch.randint(1, 64, (8 if on("even") else 4 + n % 9,)) for n in range(48)]
ROWS *= 100 if on("long") else 1
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
    tie_word_embeddings=True, attention_dropout=0.1 * on("dropout"),
)  # fmt: skip
model = LlamaForCausalLM(config)
if on("lora"):
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100, "left" if on("left") else "right")
    return {"attention_mask": labels != -100, "labels": labels, "input_ids": labels.clamp(min=0)}


if on("trainer"):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "results", use_cpu=True, report_to="none", bf16=on("bf16"), learning_rate=1e-3,
        per_device_train_batch_size=BATCH // 2, gradient_accumulation_steps=2, save_steps=2,
        save_total_limit=1, gradient_checkpointing=on("checkpointing"), disable_tqdm=True,
        ddp_find_unused_parameters=False, average_tokens_across_devices=not on("not_across"),
    )  # fmt: skip
    Trainer(model, arguments, collate, ROWS).train()
elif on("lightning"):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), enable_progress_bar=False
    )
    trainer.fit(Module(), DataLoader(ROWS, BATCH, shuffle=True, collate_fn=collate))
else:
    optimizer = torch.optim.AdamW(model.parameters())
    loader, backward = (
        DataLoader(ROWS, BATCH, shuffle=True, collate_fn=collate),
        torch.Tensor.backward,
    )
    if on("accelerate"):
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=not on("not_told"))
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        backward = accelerator.backward
    for _ in range(3):
        for batch in loader:
            backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
