"""Name the mistake that the evidence points to, and give the fix."""

from collections.abc import Collection

from everyrank._base.phrases import name_ranks
from everyrank._hangs.analysis import Fault, States, calls_at, core
from everyrank._hangs.divergence import DUMMY_INPUT, Cause, of_divergence
from everyrank._torch import source
from everyrank._trace.records import ANY_RANK, Op, Site

_NEW_GROUP = (
    "new_group was called on some ranks only, or with different lists. Every rank must make every "
    "group, in the same order, even one that it doesn't belong to."
)
_SPLIT_GROUP = (
    "only some ranks split a group, as split_group and a DeviceMesh do. Every rank of the parent "
    "group must make that call, in the same order, even one that gets no part."
)
_UNEVEN = "an all-to-all's split sizes disagree. Exchange the counts first, then the data."


def likely_cause(fault: Fault, states: States) -> Cause:
    if fault.kind == "dropped":
        rank, op = next((r, s.dropped) for r, s in sorted(states.items()) if s.dropped)
        place = f" at {op.site.file}, line {op.site.line}" if op.site else ""
        return Cause(
            f"rank {rank} dropped the handle of its i{op.name}{place}. Gloo then abandons the "
            "message, and without the explainer the job hangs. Keep every handle, and wait on it.",
            (rank,),
        )
    members = (rank for rank in fault.series.ranks if rank in states)
    if failed := sorted(r for r in members if states[r].returned and states[r].raised):
        text = f"the exception on {name_ranks(failed)}. Its traceback is in that rank's output."
        return Cause(text, tuple(failed))
    if fault.series.kind == "new_group":
        return Cause(_SPLIT_GROUP if fault.series.group else _NEW_GROUP)
    if raised := [r for r, s in states.items() if (fault.series, fault.position) in s.rejected]:
        text = "this call raised an error on another rank, which caught it and went on."
        return Cause(text, tuple(sorted(raised)))
    if fault.kind == "cycle":
        waits = [states[rank].waits[0] for rank in core(fault, states)]
        if text_of_cycle := _of_messages(waits):
            return Cause(text_of_cycle)
        return of_divergence(fault, states) or Cause(
            "the ranks use their groups in different orders, so each waits in one group for a rank "
            "that waits in another. Follow one order on every rank."
        )
    calls = list(calls_at(states, fault.series, fault.position).values())
    if fault.kind == "mismatch" and len(calls) < 2:
        return Cause("unknown, since only one of the ranks that differ said what it called.")
    if fault.series.kind == "message":
        return Cause(
            (_of_terms(calls) if fault.kind == "mismatch" else None)
            or "a message has no partner, because its other end returned first. Each send needs "
            "one recv, on the rank that it names and with the same tag."
        )
    if len({op.in_thread for op in calls}) > 1 and _has_two_threads(fault, states):
        return Cause(
            "two threads use one group, so the order of their calls is left to chance. Give the "
            "second thread a group of its own, as with async_save's process_group."
        )
    of_terms = _of_terms(calls) if fault.kind == "mismatch" else None
    divergence = of_divergence(fault, states)
    if of_terms and divergence and not divergence.culprits:
        return Cause(f"{of_terms} Or {divergence.text}")
    if divergence or of_terms:
        return divergence or Cause(of_terms or "")
    if fault.kind == "mismatch":
        return Cause(
            "the ranks call different collectives, or the same ones in a different order. A "
            "group pairs its ranks' calls by their order alone, so all must follow one sequence."
        )
    return Cause(
        "a rank returned early, or left a loop sooner than the others. Let all ranks take such a "
        "decision together, for instance by all-reducing a flag."
    )


def _has_two_threads(fault: Fault, states: States) -> bool:
    return any(
        len({op.in_thread for op in state.history or () if op.series == fault.series}) > 1
        for state in states.values()
    )


def _of_terms(calls: Collection[Op]) -> str | None:
    """Explain calls of one operation that differ in their arguments."""
    found = [op.site or Site("", 0) for op in calls]
    if all(site.through == source.RECOMPUTATION for site in found):
        return (
            "these calls matched in the forward pass, and activation checkpointing repeats them in "
            "the backward pass in another order on each rank. Checkpoint them as one region, or "
            "keep the collectives out of the checkpointed code."
        )
    subjects = {op.terms.subject for op in calls}
    forms = {(op.name, site.through == source.FSDP) for op, site in zip(calls, found, strict=True)}
    if forms == {("all_gather", True)} and len(subjects - {None}) > 1:
        return (
            "the ranks run different FSDP units, whose weights would be mixed. All ranks must run "
            f"the same modules in the same order. {DUMMY_INPUT}"
        )
    if forms in ({("reduce_scatter", True)}, {("all_reduce", True)}) and len(subjects) > 1:
        return (
            "different parameters have gradients on different ranks, within one FSDP unit. FSDP "
            "lays end to end those that exist, so one parameter's is added to another's. Use every "
            "parameter on every rank, if only times zero, or call the model's "
            "set_reduce_scatter_unused_params(True), where PyTorch has it."
        )
    objects = {site.function if "object" in (site.function or "") else None for site in found}
    if len({op.terms.operation for op in calls}) > 1 or len({site.through for site in found}) > 1:
        return None
    is_message = any(op.peer is not None for op in calls)
    if len(objects) > 1 and not (is_message and None not in objects):
        return None
    if len({op.terms.root for op in calls}) > 1:
        return "the ranks name different sources or destinations. All must pass the same."
    if len({op.terms.reduction for op in calls}) > 1:
        return "the ranks pass different reduce operations. All must pass the same op."
    if len({tuple({dtype for dtype, _ in op.terms.tensors}) for op in calls}) > 1:
        return "the dtypes differ. Only bytes are sent, so convert to one dtype first."
    if len(subjects) > 1 and len({op.terms.tensors for op in calls}) == 1:
        return (
            "the layouts differ: a tensor is transposed or permuted on some ranks only. Memory is "
            "sent as it lies, so the elements land in the wrong places. Pass a copy made with "
            ".contiguous()."
        )
    if any(op.shares for op in calls):
        return _UNEVEN
    if None not in objects:
        return (
            "the lists of objects differ in length. Receivers must pass one as long, to be filled."
        )
    if found[0].through in (source.DDP_CONSTRUCTOR, source.DDP_BACKWARD, source.FSDP):
        return "the ranks' models differ. Every rank must build and wrap the same model."
    return (
        "the shapes differ. Only bytes are sent, so every rank must know the shape in advance. Pad "
        "to a common one, or send the sizes first."
    )


def _of_messages(waits: Collection[Op]) -> str | None:
    names = {op.name for op in waits}
    if names & {"new_group", "split_group"}:
        return _NEW_GROUP if "new_group" in names else _SPLIT_GROUP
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
    return None
