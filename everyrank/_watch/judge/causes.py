"""Match a fault with the mistake that usually produces it, and give the fix."""

from collections.abc import Collection, Iterable

from everyrank._torch import source
from everyrank._watch.judge.analysis import Fault, States, calls_at
from everyrank._watch.records import ANY_RANK, Op, Site

_ALONE = (
    "only some ranks ran the DDP model. Its forward pass broadcasts buffers such as BatchNorm's, "
    "and once the order of its buckets. To evaluate on one rank, call ddp.module. If the ranks "
    "have different numbers of batches, see torch.distributed.algorithms.Join."
)
_THROUGH = {
    source.DDP_BUFFERS: _ALONE,
    source.DDP_FORWARD: _ALONE,
    source.DDP_CONSTRUCTOR: "only some ranks built the DDP wrapper, or their models differ. Every "
    "rank must wrap the same model.",
    source.DDP_BACKWARD: "the ranks have different numbers of batches, or some skipped a backward "
    "pass. DDP all-reduces in each one. Give the ranks equally many, or wrap the loop in "
    "torch.distributed.algorithms.Join([ddp]).",
    source.STATE_DICT: "only some ranks asked for a full state dict. Its shards are gathered from "
    "all ranks, so all must ask. Then let one save it.",
    source.DTENSOR: "only some ranks used a sharded tensor in a way that communicates, as "
    "full_tensor() does for a full state dict. Do it on every rank, then use the result on one.",
    source.FSDP: "the ranks made different passes through an FSDP model. Each forward and backward "
    "pass gathers parameters from all ranks, so all must run the same modules equally often.",
}
_NEW_GROUP = (
    "new_group was called on some ranks only, or with different lists. Every rank must make every "
    "group, in the same order, even one that it doesn't belong to."
)
_UNEVEN = "an all-to-all's split sizes disagree. Exchange the counts first, then the data."


def likely_cause(fault: Fault, states: States) -> str:
    if fault.series.kind == "new_group":
        return _NEW_GROUP
    if any((fault.series, fault.position) in state.rejected for state in states.values()):
        return "this call raised an error on another rank, which caught it and went on."
    if fault.kind == "cycle":
        return _of_cycle([states[rank].waits[0] for rank in fault.stuck])
    calls = list(calls_at(states, fault.series, fault.position).values())
    if fault.kind == "mismatch" and (cause := _of_terms(calls)):
        return cause
    if fault.series.kind == "message":
        return (
            "a message has no partner, because its other end returned first. Each send needs one "
            "recv, on the rank that it names and with the same tag."
        )
    if cause := _of_library(calls) or _of_branch(calls):
        return cause
    if fault.kind == "mismatch":
        return (
            "the ranks call different collectives, or the same ones in a different order. A "
            "group pairs its ranks' calls by their order alone, so all must follow one sequence."
        )
    return (
        "a rank returned early, or left a loop sooner than the others. Let all ranks take such a "
        "decision together, for instance by all-reducing a flag."
    )


def _of_terms(calls: Collection[Op]) -> str | None:
    """Explain calls of one operation that differ in their arguments."""
    found = [op.site or Site("", 0) for op in calls]
    objects = {site.function if "object" in (site.function or "") else None for site in found}
    if len({op.terms.operation for op in calls}) > 1 or len({site.through for site in found}) > 1:
        return None
    is_message = any(op.peer is not None for op in calls)
    if len(objects) > 1 and not (is_message and None not in objects):
        return None
    # Unless it's the usual `if rank == src`, a branch says more than the arguments do.
    branch = None if is_message or len(set(found)) == 1 else _of_branch(calls)
    also = f" Or {branch}" if branch else ""
    if len({op.terms.root for op in calls}) > 1:
        return f"the ranks name different sources or destinations. All must pass the same.{also}"
    if len({op.terms.reduction for op in calls}) > 1:
        return f"the ranks pass different reduce operations. All must pass the same op.{also}"
    if len({tuple({dtype for dtype, _ in op.terms.tensors}) for op in calls}) > 1:
        return f"the dtypes differ. Only bytes are sent, so convert to one dtype first.{also}"
    if any(op.shares for op in calls):
        return _UNEVEN
    if None not in objects:
        return (
            "the lists of objects differ in length. Receivers must pass one as long, to be filled."
        )
    return _of_library(calls) or (
        "the shapes differ. Only bytes are sent, so every rank must know the shape in advance. Pad "
        f"to a common one, or send the sizes first.{also}"
    )


def _of_cycle(waits: Collection[Op]) -> str:
    names = {op.name for op in waits}
    if any(op.name == "new_group" for op in waits):
        return _NEW_GROUP
    sends = {op.series.ranks for op in waits if op.name == "send"}
    if any(op.name == "recv" and op.series.ranks in sends for op in waits):
        return "a send and its recv have different tags or groups, so they don't match."
    if len(waits) == 1 and next(iter(waits)).peer == ANY_RANK:
        return "a rank expects a message, but all that could send one have returned."
    if names in ({"recv"}, {"send"}):
        verb = "receives" if names == {"recv"} else "sends"
        return (
            f"each rank {verb} first, and that call blocks until its partner does the opposite. "
            "Let one side go in the other order, or start both with batch_isend_irecv."
        )
    if names & {"send", "recv"}:
        return (
            "a rank waits for a message while its partner waits for something else. Put the send "
            "and the recv at the same point of both ranks' sequences."
        )
    return (
        _of_library(waits)
        or _of_branch(waits)
        or "the ranks use their groups in different orders, so each waits in one group for a rank "
        "that waits in another. Follow one order on every rank."
    )


def _of_library(calls: Collection[Op]) -> str | None:
    through = {op.site.through for op in calls if op.site}
    return next((cause for part, cause in _THROUGH.items() if part in through), None)


def _of_branch(calls: Iterable[Op]) -> str | None:
    branches = {(op.site.line, op.site.rank_test) for op in calls if op.site and op.site.rank_test}
    if len(branches) != 1:
        return None
    ((line, test),) = branches
    return (
        f"line {line} depends on `if {test}`, so only some ranks reach it. A collective needs "
        "every rank of its group: move it out of the branch, and use only its result inside."
    )
