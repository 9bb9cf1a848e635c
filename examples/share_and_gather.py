"""Rank 0 decides a config and shares it. Every rank predicts, and rank 0 gathers the results.

torchrun --standalone --nproc-per-node 2 share_and_gather.py
"""

from typing import Any

import torch.distributed as dist

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

SENTENCES = ["so good", "bad", "good enough", "not for me", "dull", "very fine", "good"]


def predict(sentence: str, praise: list[str]) -> str:
    return "positive" if set(sentence.split()) & set(praise) else "negative"


def main() -> None:
    init_distributed()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    box: list[Any] = [{"praise": ["good", "fine"]} if rank == 0 else None]  # Or read a file.
    dist.broadcast_object_list(box, src=0)
    config = box[0]

    mine = range(rank, len(SENTENCES), world_size)
    predictions = [(index, predict(SENTENCES[index], config["praise"]), rank) for index in mine]
    parts: list[Any] = [None] * world_size
    dist.gather_object(predictions, parts if rank == 0 else None, dst=0)

    if rank == 0:
        for index, label, sender in sorted(row for part in parts for row in part):
            print(f"{SENTENCES[index]:>11}: {label}, from rank {sender}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
