"""Programs that know nothing of everyrank. A line that ends in `# here` must be shown."""

import contextlib
import os
import resource
import signal
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from forked_jobs import job, join
from torch import nn
from torch.distributed.fsdp import fully_shard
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
    while not any(text in " ".join(f.read_text().split()) for f in Path().glob("*.txt")):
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


@job(size=3, waits_for=(1, 2), until="reported")
def rank_0_frozen_and_a_mismatch(rank):
    join()
    pair = dist.new_group([1, 2])
    total()
    if rank == 0:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1)
    threading.Thread(
        target=lambda: until_reported("may be at work") or print("reported"), daemon=True
    ).start()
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


@job()
def rank_0_has_gone_and_gloo_says_nothing(rank):
    """As on macOS and Windows, where no wait learns that a connection has closed."""
    from everyrank._guard import ending
    from everyrank._tools.watch import attach

    ending.close_connections, ending._WAKING_SECONDS = lambda group: None, 1
    join()
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        dist.all_reduce(torch.ones(1))  # here
    attach._at_exit()
    while psutil.pid_exists(pids[1]):
        time.sleep(0.2)


@job()
def expects_a_timeout(rank):
    join()
    group = dist.new_group(timeout=timedelta(seconds=8))
    if rank == 0:
        try:
            dist.barrier(group)
        except RuntimeError as error:
            print("caught", error)
    print("total", total())


@job()
def saves_when_it_fails(rank):
    join()
    try:
        dist.recv(torch.ones(1), 1 - rank)
    except RuntimeError:
        time.sleep(1)
        print("saved")


@job(size=3)
def a_save_outlasts_the_others_deadlock(rank):
    def save():
        until_reported("may be at work")
        time.sleep(3)  # Longer than a round of questions.
        print("saved")

    join()
    if rank == 2:
        save()
        dist.recv(torch.ones(1), 0)
    dist.recv(torch.ones(1), 1 - rank)


@job()
def a_threads_save_outlasts_a_mismatch(rank):
    join()
    if rank == 0:
        threading.Thread(target=lambda: until_reported("may be at work") or print("saved")).start()
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()  # A library's logger.
    dist.all_reduce(torch.ones(1 + rank))


@job()
def other_reduction(rank):
    join()
    for _ in range(3):
        dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])
    print("total", total())


@job()
def transposed_on_one_rank(rank):
    join()
    dist.broadcast(torch.ones(2, 3) if rank else torch.ones(3, 2).T, 0)
    print("total", total())


@job()
def other_experts_in_one_unit(rank):
    class Experts(nn.ModuleList):
        def forward(self, x):
            return self[rank](x) * 2

    join()
    model = fully_shard(Experts(nn.Linear(2, 2, bias=False) for _ in range(2)))
    model(torch.ones(2)).sum().backward()
    print("total", total())


def _accumulates(covers_forward):
    join()
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(1, 33):
        skip = model.no_sync if number % 8 else contextlib.nullcontext
        with skip() if covers_forward else contextlib.nullcontext():
            loss = model(torch.ones(4)).sum()
        with skip():
            loss.backward()
        if number % 8 == 0:
            optimizer.step()


@job()
def no_sync_around_backward(rank):
    _accumulates(covers_forward=False)


@job()
def no_sync_around_both(rank):
    _accumulates(covers_forward=True)


@job(stall=1)
def rank_1_joins_late(rank):
    if rank:
        until_reported("has waited")
    join()
    print("total", total())


@job(stall=1)
def nobody_holds_the_store(rank):
    """The port is taken, so that nobody else's server is there, but it accepts no connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(closed.getsockname()[1])
        threading.Thread(target=join, daemon=True).start()
        while "as torchrun" not in " ".join(Path(f"{rank}.txt").read_text().split()):
            time.sleep(0.2)
        os._exit(0)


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
    from everyrank._trace import hooks

    join()
    total()
    if rank == 0:
        hooks.find_site = None
    else:
        hooks.call_log.track = None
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
    dist.all_gather([torch.zeros(1)] * 3, torch.ones(1))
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
