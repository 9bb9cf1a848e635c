"""Follow the waits in a job's dumps to the ranks that wait for nobody.

A device runs what is queued in order, so only a rank's oldest unfinished operation says what it
waits for. Everything behind that one is a consequence.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from everyrank._tools.explain.files import Dump, Entry

Fault = Literal["absent", "behind", "differs", "silent"]
"""It never began what others wait in; is stuck in what they finished; began another operation; or
left no dump."""
_MESSAGE = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d+)")
_SAME_INPUTS = ("all_reduce", "allreduce", "broadcast", "reduce_scatter")


@dataclass
class Findings:
    ranks: list[int]
    heads: dict[int, Entry]
    """Each waiting rank's oldest unfinished operation."""
    waits_for: dict[int, frozenset[int]] = field(default_factory=dict)
    culprits: dict[int, Fault] = field(default_factory=dict)
    disagree: list[int] = field(default_factory=list)
    """Ranks whose calls differ, with no majority."""


class _Job:
    def __init__(self, dumps: dict[int, Dump], others: set[int]) -> None:
        self.dumps = dumps
        self.begun: dict[str, dict[int, int]] = defaultdict(dict)
        for rank, dump in dumps.items():
            for entry in dump.entries:
                if not entry.is_p2p:
                    self.begun[entry.process_group[0]][rank] = entry.collective_seq_id
        # Gloo's dumps have no usable list of members, and there a member is who made a call.
        texts = {name: g for dump in dumps.values() for name, g in dump.pg_config.items() if name}
        self.members = {name: group.members() for name, group in texts.items()}
        listed = {rank for members in self.members.values() for rank in members}
        self.ranks = list(range(max(listed | set(dumps) | others) + 1))
        for name, begun in self.begun.items():
            self.members[name] = self.members.get(name) or sorted(begun)
        self.members["0"] = self.ranks
        self.least = {name: self._least_begun(name) for name in self.begun}
        self.retired = {
            (entry.process_group[0], entry.collective_seq_id)
            for dump in dumps.values()
            for entry in dump.entries
            if entry.retired and not entry.is_p2p
        }
        self.open = {rank: self._unfinished(rank) for rank in dumps}

    def _least_begun(self, group: str) -> int:
        begun = self.begun[group]
        # A record that has wrapped round may have lost all of a group's calls.
        whole = [r for r, d in self.dumps.items() if d.entries and d.entries[0].record_id == 0]
        idle = group == "0" and any(rank not in begun for rank in whole)
        return 0 if idle else min(begun.values())

    def _unfinished(self, rank: int) -> list[Entry]:
        found, finished = [], _in_finished_batches(self.dumps[rank].entries)
        for entry in self.dumps[rank].entries:
            if entry.profiling_name.startswith("gloo:"):
                # Gloo retires a call that timed out like any other. It is the last that a rank
                # made in its group, and the first that a peer didn't.
                group, number = entry.process_group[0], entry.collective_seq_id
                last = self.begun[group].get(rank) == number == self.least.get(group, 0) + 1
                # It retires a call just after that has returned, so a dump may come in between.
                over = number <= self.least.get(group, 0) and (group, number) in self.retired
                found += [entry] * (last or not (entry.retired or (over and not entry.is_p2p)))
            elif entry.state != "completed" and not entry.profiling_name.endswith(":coalesced"):
                found += [entry] * (id(entry) not in finished)
        return found

    def has_finished(self, rank: int, entry: Entry) -> bool:
        """Whether ``rank`` is known to be past a collective that another rank recorded."""
        group, number = entry.process_group[0], entry.collective_seq_id
        if rank not in self.dumps:
            return False
        later = [e for e in self.open[rank] if e.process_group[0] == group and not e.is_p2p]
        if later:
            return later[0].collective_seq_id > number
        if rank in self.begun[group]:
            return self.begun[group][rank] >= number
        # A dump of the unfinished entries alone still has counters, in the order of the groups.
        dump = self.dumps[rank]
        if len(dump.pg_config) != len(dump.pg_status) or group not in dump.pg_config:
            return False
        if not all(key.isdecimal() for key in (*dump.pg_config, *dump.pg_status)):
            return False
        place = sorted(dump.pg_config, key=int).index(group)
        return (
            dump.pg_status[sorted(dump.pg_status, key=int)[place]].last_completed_collective
            == number
        )


def _batch(entry: Entry) -> tuple[str, bool, int]:
    """The calls of one ``batch_isend_irecv``, or of another coalesced block, share a number."""
    number = entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id
    return entry.process_group[0], entry.is_p2p, id(entry) if number is None else number


def _in_finished_batches(entries: list[Entry]) -> set[int]:
    """A batch's calls stay "scheduled" for ever. Its state is in a ``coalesced`` entry after them.

    A dump of the unfinished entries alone keeps the calls, and lacks that entry if it has finished.
    """
    calls: dict[tuple[str, bool, int], list[Entry]] = defaultdict(list)
    finished: set[int] = set()
    latest: dict[str, tuple[str, bool, int]] = {}
    for entry in entries:
        group = entry.process_group[0]
        if not entry.profiling_name.endswith(":coalesced"):
            latest[group] = _batch(entry)
            calls[latest[group]].append(entry)
        elif (batch := latest.pop(group, None)) and _closes(entry, batch):
            members = calls.pop(batch)
            if entry.state == "completed":
                finished.update(map(id, members))
    return finished | {
        id(entry) for batch in calls.values() if len(batch) > 1 for entry in batch if entry.is_p2p
    }


def _closes(entry: Entry, batch: tuple[str, bool, int]) -> bool:
    _, is_p2p, number = batch
    return number == (entry.p2p_seq_id if is_p2p else entry.collective_seq_id)


def follow(dumps: dict[int, Dump], unreadable: set[int]) -> Findings:
    job = _Job(dumps, unreadable)
    found = Findings(job.ranks, {rank: ops[0] for rank, ops in sorted(job.open.items()) if ops})
    together: dict[tuple[str, int], list[int]] = defaultdict(list)
    for rank, head in found.heads.items():
        members = job.members.get(head.process_group[0], [])
        if not head.is_p2p:
            together[head.process_group[0], head.collective_seq_id].append(rank)
        else:
            batch = [each for each in job.open[rank] if _batch(each) == _batch(head)]
            peers = [int(m[1]) for each in batch if (m := _MESSAGE.search(each.profiling_name))]
            if known := frozenset(members[peer] for peer in peers if peer < len(members)):
                found.waits_for[rank] = known
    for (group, _), ranks in together.items():
        _judge_collective(job, found, ranks, set(job.members[group]) - set(ranks))
    for rank in set().union(*set(found.waits_for.values())) - found.heads.keys():
        found.culprits[rank] = "absent" if rank in dumps else "silent"
    # A missing dump proves little beside a rank that is seen to be at fault.
    seen = {rank: fault for rank, fault in found.culprits.items() if fault != "silent"}
    found.culprits = dict(sorted((seen or ({} if found.disagree else found.culprits)).items()))
    return found


def _judge_collective(job: _Job, found: Findings, ranks: list[int], others: set[int]) -> None:
    calls = {rank: _terms(found.heads[rank]) for rank in ranks}
    past = {rank for rank in others if job.has_finished(rank, found.heads[ranks[0]])}
    (usual, most), *rest = Counter(calls.values()).most_common()
    if rest and most > rest[0][1]:
        found.culprits |= {rank: "differs" for rank in ranks if calls[rank] != usual}
    elif rest:
        found.disagree += ranks
    elif past and not (others - past) & job.dumps.keys():
        found.culprits |= dict.fromkeys(ranks, "behind")
    else:
        found.waits_for |= dict.fromkeys(ranks, frozenset(others - past))


def _terms(entry: Entry) -> str:
    alike = any(name in entry.profiling_name for name in _SAME_INPUTS)
    return f"{entry.profiling_name} {(entry.input_sizes, entry.input_dtypes) if alike else ''}"
