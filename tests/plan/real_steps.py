"""Run a plan's own lines on real ranks, and measure with tools that share nothing with it."""

import contextlib
import gc
import os
from collections import Counter
from itertools import accumulate

import torch
import torch.distributed as dist

from everyrank import launch, record, span

_MARK = 123_457  # No tensor of a model has so many bytes.

SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
CONFIGS = {
    "llama": SMALL,
    "qwen3": SMALL | {"tie_word_embeddings": True},
    "mixtral": SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 4, "vocab_size": 1000} | NO_DROPOUT,
}


def from_config(kind, batch, length, config=None):
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(kind, **config or CONFIGS[kind])
    tokens = torch.randint(config.vocab_size, (batch, length))
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return model, {"input_ids": tokens, "labels": tokens}, lambda output: output.loss


def _train(make, code, name):
    torch.manual_seed(0)
    model, inputs, loss_of = make()
    names = {"torch": torch, "model": model, "device": torch.device("cpu")}
    exec(code, names)
    model, optimizer, losses = names["model"], names["optimizer"], []
    del names
    for step in range(3):  # DDP makes its buckets again in the second.
        if last := step == 2:
            gc.collect()
            dist.barrier()
            torch.empty(_MARK, dtype=torch.uint8)
        with span(name) if last else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast(" in code):
                loss = loss_of(model(**inputs) if isinstance(inputs, dict) else model(inputs))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _peaks(make, codes):
    os.environ["KINETO_LOG_LEVEL"] = "6"
    make()  # Whatever is imported or cached once is not the step's.
    gc.collect(), gc.freeze()
    results = []
    for number, code in enumerate(codes):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            torch.autograd._enable_record_function(False)  # Only the allocator's events are wanted.
            losses = _train(make, code, str(number))
            gc.collect()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
        totals = list(accumulate(changes))
        results.append((max(totals[changes.index(_MARK) + 1 :]), losses))
    return results


def measure(make, layouts, ranks):
    """Return for each layout the largest rank's peak, each rank's bytes, and rank 0's losses."""
    with record() as timeline:
        codes = [layout.code for layout in layouts]
        found = launch(_peaks, make, codes, world_size=ranks, device="cpu", timeout=600)
    results = []
    for number in range(len(layouts)):
        sizes = [Counter() for _ in range(ranks)]
        for call in timeline.collectives(during=str(number)):
            if len(call.group) > 1:
                sizes[call.rank][call.name] += call.bytes
        results.append((max(rank[number][0] for rank in found), sizes, found[0][number][1]))
    return results
