"""More wrong answers to the exercise of cifar_training."""


# %% the losses are not divided
def accumulate(ddp, micro_batches):
    *early, (x, y) = micro_batches
    with ddp.no_sync():
        for early_x, early_y in early:
            F.cross_entropy(ddp(early_x), early_y).backward()
    F.cross_entropy(ddp(x), y).backward()


# %% every micro-batch is under no_sync
def accumulate(ddp, micro_batches):
    with ddp.no_sync():
        for x, y in micro_batches:
            (F.cross_entropy(ddp(x), y) / len(micro_batches)).backward()


# %% the first micro-batch communicates, not the last
def accumulate(ddp, micro_batches):
    (x, y), *later = micro_batches
    (F.cross_entropy(ddp(x), y) / len(micro_batches)).backward()
    with ddp.no_sync():
        for x, y in later:
            (F.cross_entropy(ddp(x), y) / len(micro_batches)).backward()
