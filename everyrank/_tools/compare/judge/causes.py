"""Causes that several findings share, each with the cure that fits this script."""

from everyrank._tools.compare.records import Facts, Rank, Step

NO_BROADCAST = (
    "Each rank made its own, and nothing copied rank 0's to the others, as DDP's constructor does. "
    "Seed all ranks alike until the model is built."
)
CHANGED_ON_SOME = "Something changes it on some ranks only, or from each rank's own data."
_TO_JOIN = {
    "Accelerate": "On the CPU, Accelerate needs cpu=True, or ACCELERATE_USE_CPU=1 and no edit.",
    "Trainer": "On the CPU, the Trainer needs use_cpu=True.",
    "Lightning": "Give Lightning's Trainer as many devices as there are ranks.",
}


def unwrapped(facts: Facts) -> str:
    if facts.grouped:  # Accelerate may form a group, and still take each process for the only one.
        return f"Neither DDP nor FSDP wraps the model. {_TO_JOIN.get(facts.framework, '')}".strip()
    cure = _TO_JOIN.get(facts.framework, "Call init_process_group, and wrap the model in DDP.")
    return f"The processes never formed a group, so each trains alone. {cure}"


def same_data(rank: Rank) -> str:
    facts = rank.facts
    if facts.from_stream:
        cause = (
            "Each reads the whole IterableDataset, which no sampler can deal out. Split the stream "
            "by rank and worker in its __iter__, or with datasets' split_dataset_by_node."
        )
    elif not facts.has_loader and any("the training loop" in step.draws for step in rank.steps):
        cause = "They draw batches from one seed. Once the model is built, add the rank to it."
    elif facts.has_loader:
        cause = "Nothing deals out the batch. Give the DataLoader a DistributedSampler."
    else:
        cause = "Nothing deals out the batch. Slice it by rank."
    if facts.replicas or facts.sharded:
        return cause
    return unwrapped(facts) if facts.framework else f"{cause} {unwrapped(facts)}"


def not_averaged(facts: Facts, steps: list[Step]) -> str:
    """``steps`` is the first step, on each rank, at which their gradients differ."""
    is_wrapped = facts.replicas or facts.sharded
    if not facts.grouped or (facts.framework and not is_wrapped):
        return unwrapped(facts)
    if not is_wrapped:
        why = "neither DDP nor FSDP wraps the model, and nothing else averages this gradient"
    elif not facts.replicas:
        why = "no fully_shard call covers this parameter, and nothing else averages its gradient"
    elif any(step.last_ddp_call == "no_sync" for step in steps):
        why = "the step's last forward pass ran under no_sync(), which is only for earlier ones"
    elif not all(step.last_ddp_call for step in steps):
        why = "the forward pass went around the wrapper, as ddp.module(x) does. Call the wrapper"
    else:
        why = "DDP doesn't hold this parameter, or its gradient is changed after DDP's averaging"
    if steps[0].number == 1:
        return f"Their gradients were never averaged: {why}."
    return f"Averaging worked until step {steps[0].number}. There, {why}."


def mean_of_means(facts: Facts) -> str:
    if facts.framework != "Trainer":
        return (
            "Sum it, divide by the targets of the whole batch, and multiply by the number of ranks."
        )
    return (
        "Set average_tokens_across_devices=True in the Trainer's arguments, and have a "
        "compute_loss of your own divide by num_items_in_batch."
    )
