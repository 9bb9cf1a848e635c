"""Each library's own way to train, first as it is meant and then with one rank-0-only call."""

import os

import accelerate
import deepspeed
import lightning
import torch
from forked_jobs import job
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

AT_ONCE = 2
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
ROWS = [{"x": torch.full((4,), n / 16), "labels": torch.ones(1)} for n in range(16)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layer(x), labels)}


def with_accelerate(faulty):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2))
    for batch in loader:
        accelerator.backward(loss := model(**batch)["loss"])
        optimizer.step()
        if accelerator.is_main_process or not faulty:
            accelerator.gather_for_metrics(loss.detach())  # accelerate
    accelerator.end_training()


def with_trainer(faulty):
    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.is_world_process_zero or not faulty:
                trainer.evaluate(ROWS)  # trainer

    arguments = TrainingArguments(
        "run", use_cpu=True, ddp_backend="gloo", max_steps=3, per_device_train_batch_size=2,
        report_to="none",
    )  # fmt: skip
    trainer = Trainer(Model(), arguments, train_dataset=ROWS, callbacks=[Report()])
    trainer.train()


def with_lightning(faulty):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            if self.trainer.is_global_zero or not faulty:
                self.log("loss", loss, sync_dist=True)  # lightning
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
    trainer.fit(Module(), DataLoader(ROWS, 2))


def with_deepspeed(faulty):
    model = Model()
    config = {"train_batch_size": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    config["zero_allow_untested_optimizer"] = True
    deepspeed.init_distributed("gloo")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in DataLoader(ROWS[:6], 2):
        engine.backward(engine(**batch)["loss"])
        engine.step()
        if engine.global_rank == 0 or not faulty:
            engine.save_checkpoint("saved")  # deepspeed


def add(program, faulty):
    def rank(_):
        program(faulty)
        print("trained")

    rank.__name__ = program.__name__.replace("with", "faulty" if faulty else "sound")
    job()(rank)


for program in (with_accelerate, with_trainer, with_lightning, with_deepspeed):
    add(program, False), add(program, True)


@job()
def accelerate_without_its_cpu_flag(rank):
    os.environ.update(ACCELERATE_USE_CPU="0", CUDA_VISIBLE_DEVICES="")
    accelerator, model = accelerate.Accelerator(), nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    for _ in range(2):
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
    print("processes", accelerator.num_processes)
