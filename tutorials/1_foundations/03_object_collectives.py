"""
Object collectives
==================

Rank 0 has read a config, and every rank needs it. Every rank has a list of predictions, each of a
different length, and rank 0 must write them out. Collectives move tensors of agreed sizes, so how
do you move these?

You will run a script that does both, and meet the other object collectives and their traps. Then
you will see which device they touch, what they cost, and whom they trust. Read
:lesson:`collectives` first.
"""

# %%
# Share a config, gather predictions
# ----------------------------------
# An *object collective* moves any Python object that ``pickle`` can save. Just as a tensor
# collective fills a tensor that you pass in, these fill a list.

from everyrank import examples

examples.show("share_and_gather.py")

# %%

output = examples.show_run("torchrun --standalone --nproc-per-node 2 share_and_gather.py")

script = examples.load("share_and_gather.py")
sentences = script.SENTENCES
labels = [script.predict(sentence, ["good", "fine"]) for sentence in sentences]
assert [line.split()[-4].rstrip(",") for line in output.splitlines()] == labels

# %%
# **Broadcast** copies from one rank to all. Use it for whatever must be decided only once, such as
# a random seed or the name of a run. The other ranks pass a list of the same length, to be filled.
#
# **Gather** brings one object from each rank to one. Seven sentences don't divide by two, and they
# don't have to. The parts arrive in rank order, not in the data's order, which is why each
# prediction carries its index.
#
# Two traps in those lists
# ------------------------
# A broadcast replaces the *items of the list*. Write the list in the call, and the result goes into
# a list that nobody keeps: there is no error, and each rank goes on with the config that it had.
# And a gather fills the places that it finds, but appends none.

import torch.distributed as dist

from everyrank import current_device, figures, launch


def fall_into_both() -> tuple[dict[str, int], str]:
    config = {"seed": 100 + dist.get_rank()}
    dist.broadcast_object_list([config], src=0)
    try:
        dist.all_gather_object([], config)
    except IndexError as error:
        return config, repr(error)
    return config, "no error"


results = launch(fall_into_both)
for rank, (config, complaint) in enumerate(results):
    print(f"rank {rank}: after the broadcast {config}, and from the gather {complaint}")
    assert config == {"seed": 100 + rank} and "IndexError" in complaint

# %%
# So name the list and read the object back out of it, and gather into ``[None] * world_size``, as
# the script does.
#
# The other three
# ---------------
# - **Scatter** gives each rank its own item from one rank's list.
# - **All-gather** is a gather whose result goes to everyone. It suits metrics with no fixed shape,
#   such as counts of labels. Send counts rather than ratios: counts add up exactly, whatever the
#   size of each share.
# - **Send and receive** involve two ranks only, and the others need not call anything.
#
# There is no reduce, since PyTorch can't know how to add your objects.

from collections import Counter
from typing import Any


def the_other_three() -> tuple[list[str], Counter[str], Any]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    box, shares = [None], [labels[r::world_size] for r in range(world_size)]
    dist.scatter_object_list(box, shares if rank == 0 else None, src=0)

    counts = [None] * world_size
    dist.all_gather_object(counts, Counter(box[0]))

    inbox = [None]
    if rank == 2:
        dist.send_object_list([{"skipped": "0017.jpg"}], dst=0)
    elif rank == 0:
        dist.recv_object_list(inbox, src=2)
    return box[0], sum(counts, Counter()), inbox[0]


shares, totals, received = zip(*launch(the_other_three, world_size=3), strict=True)
assert shares == (labels[0::3], labels[1::3], labels[2::3])
assert totals == (Counter(labels),) * 3
assert received == ({"skipped": "0017.jpg"}, None, None)
print("scattered:   ", [len(share) for share in shares], "labels")
print("all-gathered:", totals[0])
print("received:    ", received)

# %%
# What is underneath
# ------------------
# A backend moves only tensors, and a receiver must allocate its tensor before anything arrives.
# Predict: how many tensor collectives does one ``all_gather_object`` take?
#
# ``pickle`` turns an object into bytes, and bytes fit in a ``uint8`` tensor. But no rank knows how
# long the others' are. So it takes two: one for the lengths, and one for the bytes, padded to the
# longest.

import pickle

import torch

from everyrank import record, span


def all_gather_by_hand(obj: Any) -> tuple[list[Any], list[int]]:
    device, world_size = current_device(), dist.get_world_size()
    data = torch.frombuffer(bytearray(pickle.dumps(obj)), dtype=torch.uint8)

    sizes = torch.empty(world_size, dtype=torch.int64, device=device)
    dist.all_gather_single(sizes, torch.tensor([len(data)], device=device))
    lengths = sizes.tolist()

    padded = torch.zeros(max(lengths), dtype=torch.uint8, device=device)
    padded[: len(data)] = data
    everything = padded.new_empty(world_size * len(padded))
    dist.all_gather_single(everything, padded)  # Once called all_gather_into_tensor.

    rows = everything.view(world_size, -1).cpu().numpy()
    return [pickle.loads(row[:n].tobytes()) for row, n in zip(rows, lengths, strict=True)], lengths


def my_object() -> dict[str, Any]:
    return {"rank": dist.get_rank(), "tokens": list(range([10, 120, 40][dist.get_rank()]))}


def ours_and_theirs() -> list[int]:
    ours, lengths = all_gather_by_hand(my_object())
    theirs = [None] * dist.get_world_size()
    with span("theirs"):
        dist.all_gather_object(theirs, my_object())
    assert ours == theirs
    return lengths


with record() as timeline:
    lengths = launch(ours_and_theirs, world_size=3)[0]
print("Ours equals PyTorch's. Bytes of pickle per rank:", lengths)

# %%
# Does PyTorch do it the same way? ``record`` noted every collective of that launch, including those
# that PyTorch made on our behalf, and ``span`` named the stretch to look at.

calls = [(event.name, event.bytes) for event in timeline.collectives(rank=0, during="theirs")]
assert calls == [("all_gather", 3 * 8), ("all_gather", 3 * max(lengths))]
print("Its collectives, with the bytes gathered:", calls)

# %%
# Three lengths of eight bytes each, then three times the longest pickle: the padding is sent too.

figures.show_bars(
    {f"from rank {r}": {"pickle": n, "padding": max(lengths) - n} for r, n in enumerate(lengths)},
    xlabel="bytes sent",
    title="Every rank sends as much as the largest object",
    alt="Three bars of equal length, one per rank. Rank 1's is all pickled data. Most of rank 0's "
    "and over half of rank 2's is padding.",
)

# %%
# Which device carries the bytes?
# -------------------------------
# Our version put its tensors on this rank's device. Of PyTorch's functions, only the broadcast,
# send and receive take a ``device``. Without one, they all use the CPU if the group has a backend
# for it, as ``"gloo"`` and ``"cpu:gloo,cuda:nccl"`` do. Otherwise they use the group's first
# device, which for ``"nccl"`` or ``"xccl"`` is the accelerator.
#
# PyTorch picks a *type* of device, with no index. On an accelerator that means the current one,
# number 0 until the rank is bound (:lesson:`devices`). So a script that broadcasts its config
# before ``torch.accelerator.set_device_index`` sends from GPU 0 on every rank. NCCL then hangs, or
# reports ``Multiple Ranks are using the same GPU/Partition`` (in older versions, ``Duplicate GPU
# detected``). Bind first. Or keep objects off the accelerator altogether, with a group that has a
# CPU backend too.
#
# A tensor in an object keeps its sender's device
# -----------------------------------------------
# Pickle records which device a tensor was on, and the receiver puts it back there. The device that
# carried the bytes has no say. Rank 0 sends one tensor from its own device, and one from ``meta``,
# a device that every machine has, whose tensors have shapes but no data.


def tensors_inside() -> tuple[str, list[str]]:
    box = [torch.ones(2, device=current_device()), torch.ones(2, device="meta")]
    if dist.get_rank() != 0:
        box = [None, None]
    dist.broadcast_object_list(box, src=0)
    return str(current_device()), [str(tensor.device) for tensor in box]


(senders_device, _), (_, arrived_on) = launch(tensors_inside)
assert arrived_on == [senders_device, "meta"]
print("On rank 1 they are on:", arrived_on)

# %%
# With GPUs, rank 1 now holds a tensor on *rank 0's* GPU, and has opened a context there to do so,
# which takes memory of its own. After an ``all_gather_object``, every rank has a context on each
# GPU of its machine. Call ``.cpu()`` on tensors before you put them in an object.
#
# What it costs
# -------------
# An object is pickled, copied into a tensor, announced by its length, sent, copied out and
# unpickled. A tensor is just sent. We all-gather the same numbers in three forms.

import statistics
import time
from collections.abc import Callable


def median_ms(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(7):
        dist.barrier()
        began = time.perf_counter()
        call()
        if current_device().type != "cpu":
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def time_three_ways(count: int) -> dict[str, float]:
    on_cpu = torch.arange(count, dtype=torch.float32)
    as_list, tensor = on_cpu.tolist(), on_cpu.to(current_device())
    output = tensor.new_empty(2 * count)
    objects = [None, None]
    times = {
        "a tensor": median_ms(lambda: dist.all_gather_single(output, tensor)),
        "a tensor as an object": median_ms(lambda: dist.all_gather_object(objects, on_cpu)),
        "a list as an object": median_ms(lambda: dist.all_gather_object(objects, as_list)),
    }
    assert objects[0] + objects[1] == output.tolist()
    return times


small, large = (launch(time_three_ways, count)[0] for count in (10, 1_000_000))
print(f"{'numbers per rank':<22}{'10':>11}{'1,000,000':>13}")
for form in small:
    print(f"{form:<22}{small[form]:8.2f} ms{large[form]:10.2f} ms")

# %%
# These times are one CPU's, and yours will differ. For ten numbers they are mostly the wait for the
# other rank, in no reliable order. For a million, the copying shows, and a list is worst because
# each number is pickled by itself. On an accelerator the gap has another cause as well: the
# receiver must read the length before it can go on, which makes Python wait for all the work queued
# on the device. An object collective also has no ``async_op``, so nothing can overlap it. Use one
# per epoch freely, and none per step.
#
# Why pickle needs trust
# ----------------------
# A pickle is a program for rebuilding an object, and it may call any function. Whoever can send
# you one can run code in your process. This one only prints.


class Visitor:
    def __reduce__(self) -> tuple[Any, ...]:
        return print, ("This line was printed on rank 1, by rank 0's object.",)


def receive_visitor(weights_only: bool) -> str:
    box = [Visitor()]
    if dist.get_rank() == 0:
        dist.send_object_list(box, dst=1, weights_only=weights_only)
        return "sent"
    try:
        dist.recv_object_list(box, src=0, weights_only=weights_only)
    except pickle.UnpicklingError:
        return "refused"
    return "ran"


assert launch(receive_visitor, False) == ["sent", "ran"]
assert launch(receive_visitor, True) == ["sent", "refused"]
print("With weights_only=True, rank 1 refused it.")

# %%
# ``weights_only=True`` accepts tensors, numbers, strings and plain containers, and every rank must
# pass it. It narrows this one door. By default a process group neither authenticates its peers nor
# encrypts what they send, so a job belongs on a network that you trust in any case.
#
# In depth
# --------
# Global ranks and group ranks
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# A *subgroup* is a process group of only some ranks. Each member then has two numbers: its
# *global rank* in the whole job, and its *group rank*, counted from 0 within the subgroup. Ranks 1
# and 2 form one below. Predict who sends for ``src=1``.


def who_sends() -> list[str] | None:
    pair = dist.new_group([1, 2])  # Every rank makes this call, members or not.
    if dist.get_rank() == 0:
        return None
    first, second = ([f"global rank {dist.get_rank()}"] for _ in range(2))
    dist.broadcast_object_list(first, src=1, group=pair)
    dist.broadcast_object_list(second, group_src=1, group=pair)
    return first + second


senders = launch(who_sends, world_size=3)[1]
assert senders == ["global rank 1", "global rank 2"]
print(f"src=1 is {senders[0]}, and group_src=1 is {senders[1]}")

# %%
# ``src`` and ``dst`` are global ranks, even when you pass ``group``. ``group_src`` and
# ``group_dst`` count within the group. The lists that a gather fills are in group order.
#
# Testing the rule for the device, without a GPU
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# An object that is sent through the ``meta`` device can't be read, since the bytes are lost. So we
# register two backends of our own for that device, and see which groups choose it over the CPU.

from datetime import timedelta


def make_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def try_backends() -> dict[str, str]:
    dist.Backend.register_backend("toy", make_backend, devices=["meta"])
    dist.Backend.register_backend("toy_with_cpu", make_backend, devices=["meta", "cpu"])
    carriers = {}
    for backend in ("gloo", "toy", "cpu:gloo,meta:toy", "toy_with_cpu"):
        group = dist.new_group(backend=backend)
        try:
            dist.all_gather_object([None, None], "anything", group=group)
            carriers[backend] = "cpu"
        except RuntimeError as error:
            assert "meta tensor" in str(error)
            carriers[backend] = "meta"
    return carriers


carriers = launch(try_backends, device="cpu")[0]
for backend, device_type in carriers.items():
    print(f"{backend:>17}: {device_type}")
assert list(carriers.values()) == ["cpu", "meta", "cpu", "cpu"]

# %%
# Next, :lesson:`ring_all_reduce` opens up the tensor collective that training depends on.
#
# Exercise
# --------
# Rebuild a broadcast of one object from ``pickle`` and ``dist.broadcast``. Ranks other than ``src``
# pass ``None``, and all ranks return the object.

from everyrank import check


def broadcast_object(obj: Any, src: int) -> Any:
    raise NotImplementedError


# %%
# The check sends objects of different sizes, from different ranks, in jobs of two and of three.


def test_broadcast_object() -> None:
    last = dist.get_world_size() - 1
    for src, obj in [(last, {"lr": 0.1, "seed": 7}), (0, list(range(1000))), (1, 0)]:
        arrived = broadcast_object(obj if dist.get_rank() == src else None, src)
        assert arrived == obj, f"rank {src} sent {obj!r:.40}, but this rank got {arrived!r:.40}"


check(test_broadcast_object)

# %%
# .. dropdown:: Solution
#
#    .. code-block:: python
#
#       def broadcast_object(obj: Any, src: int) -> Any:
#           data = torch.tensor(list(pickle.dumps(obj)), dtype=torch.uint8, device=current_device())
#           length = torch.tensor([len(data)], device=data.device)
#           dist.broadcast(length, src)
#           if dist.get_rank() != src:
#               data = data.new_empty(length.item())
#           dist.broadcast(data, src)
#           return pickle.loads(bytes(data.tolist()))
#
# .. dropdown:: A plausible wrong answer
#
#    A broadcast never resizes the receiver's tensor, and the pickle of ``None`` is too short.
#
#    .. code-block:: python
#
#       def broadcast_object(obj: Any, src: int) -> Any:
#           data = torch.tensor(list(pickle.dumps(obj)), dtype=torch.uint8, device=current_device())
#           dist.broadcast(data, src)
#           return pickle.loads(bytes(data.tolist()))
