"""Programs that know nothing of everyrank. A line that ends in `# here` must be shown."""

import contextlib
import os
import resource
import signal
import threading
import time

import psutil
import torch
import torch.distributed as dist
from forked_jobs import job, join
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def train(steps=8, each_step=lambda step: None):
    model = DistributedDataParallel(nn.Linear(4, 4))
    for step in range(steps):
        model(torch.ones(4)).sum().backward()
        each_step(step)
    print("trained")


def total():
    dist.all_reduce(x := torch.ones(1))
    return x.item()


def until_reported(text):
    """Be slow for as long as it takes, on any machine."""
    while not any(text in open(f).read() for f in os.listdir() if f.endswith(".txt")):  # noqa: SIM115
        time.sleep(0.2)  # here


@job(size=3, store="rank 0")
def metric_on_rank_0(rank):
    join()

    def log(step):
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # here

    train(each_step=log)


@job(store="file")
def both_receive(rank):
    join()
    dist.recv(torch.ones(1), 1 - rank)  # here


@job()
def unused_parameter(rank):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.two = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.one(x) if rank else self.two(self.one(x))

    join()
    model = DistributedDataParallel(Heads())
    model(torch.ones(2)).sum().backward()
    dist.all_reduce(torch.ones(()))  # here


@job(size=3, waits_for=(1, 2))
def rank_0_frozen_and_a_mismatch(rank):
    join()
    pair = dist.new_group([1, 2])
    total()
    if rank == 0:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1)
    dist.all_reduce(torch.ones(rank), group=pair)  # here


@job(keep_running=True, until="is left running")
def kept_for_a_debugger(rank):
    join()
    dist.broadcast(torch.ones(1), rank)


@job(store="rank 0")
def rank_0_has_fewer_batches(rank):
    join()
    train(5 + rank)
    dist.destroy_process_group()


@job()
def rank_1_has_fewer_batches(rank):
    join()
    train(6 - rank)


@job(size=3)
def rank_1_is_killed(rank):
    join()
    train(each_step=lambda step: (step, rank) == (3, 1) and os.kill(os.getpid(), signal.SIGKILL))


@job(store="rank 0")
def rank_0_is_killed_with_the_store(rank):
    join()
    train(each_step=lambda step: (step, rank) == (3, 0) and os.kill(os.getpid(), signal.SIGKILL))


@job()
def rank_1_raises(rank):
    join()
    total()
    if rank:
        raise KeyError("no such batch")  # here
    total()


@job(stall=2)
def slow_save(rank):
    join()
    train(each_step=lambda step: (step, rank) == (3, 1) and until_reported("No progress"))


@job(size=3, stall=2)
def rank_2_is_frozen_for_a_while(rank):
    join()
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    if rank == 0:
        threading.Thread(
            target=lambda: until_reported("No progress") or os.kill(pids[2], signal.SIGCONT)
        ).start()
    print("total", total())


@job(stall=2)
def a_thread_sends_late(rank):
    def send():
        until_reported("No progress")
        dist.send(torch.ones(1), 1 - rank)

    join()
    threading.Thread(target=send).start()
    dist.recv(torch.ones(1), 1 - rank)


def _trains_without_its_store(rank, how):
    server = join().server.pid
    total()
    if rank == 0:
        os.kill(server, how)
    train(each_step=lambda step: time.sleep(0.2))


@job()
def store_is_killed(rank):
    _trains_without_its_store(rank, signal.SIGKILL)


@job()
def store_is_frozen(rank):
    _trains_without_its_store(rank, signal.SIGSTOP)


@job()
def disk_is_full(rank):
    join()
    resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))
    train()


@job()
def log_is_full(rank):
    join()
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
    train()


@job()
def the_watcher_has_a_bug(rank):
    from everyrank._watch import hooks

    join()
    total()
    if rank == 0:
        hooks.find_site = None
    else:
        hooks.ledger.track = None
    train(each_step=lambda step: time.sleep(3 * (step == rank)))


@job(size=3)
def what_gloo_lets_pass(rank):
    join()
    dist.all_reduce(torch.ones([(6,), (2, 3), (3, 2)][rank]))
    dist.broadcast(torch.ones(() if rank else (1,)), 0)
    if rank == 0:
        dist.send(torch.ones(2), 1)
    elif rank == 1:
        dist.recv(torch.ones(5), 0)
    if rank < 2:
        dist.barrier(dist.new_group([0, 1]))
    dist.all_reduce(torch.ones(2, 2)[:, 0])
    print("total", total())


@job()
def recovers_from_a_failure(rank):
    place = join()
    with contextlib.suppress(RuntimeError, KeyError):
        try:
            total()
            if rank == 0:
                raise KeyError
            total()
        finally:
            dist.destroy_process_group()
    dist.init_process_group("gloo", (place.folder / "again").as_uri(), rank=rank, world_size=2)
    print("total", total())


@job()
def groups_in_turn(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    for turn in range(3):
        dist.init_process_group(store=dist.PrefixStore(str(turn), store), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1 + turn + (turn == 2) * rank))  # here
        dist.destroy_process_group()


@job()
def forked_workers(rank):
    join()
    batches = DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    print("sum", sum(batch.item() * total() for batch in batches))


def _count_ports():
    join()
    train()
    listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    print("ports", len(listening))
    total()


@job()
def ports_when_watched(rank):
    _count_ports()


@job(watched=False)
def ports_when_not(rank):
    _count_ports()


@job()
def straggler(rank):
    def augment(step):
        time.sleep(0.08 * rank)  # here

    join()
    train(40, augment)
    dist.destroy_process_group()


@job()
def interrupted(rank):
    def press_ctrl_c(step):
        time.sleep(0.08 * rank)
        if (step, rank) == (30, 1):
            raise KeyboardInterrupt

    join()
    train(40, press_ctrl_c)
