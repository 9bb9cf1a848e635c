"""Say why a job is slow, from where each rank's time went."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from everyrank._base.phrases import name_ranks
from everyrank._trace.time_use import Spot, TimeUse

_LEAST_SAMPLES, _LEAST_ROUNDS = 30, 4
# Shares of a rank's time. Smaller ones are not worth a verdict, and a busy machine makes them.
_UNEVEN, _COSTLY = 0.15, 0.2
_WAITS, _BUSY = ("collective", "message"), ("work", "input")
_MOST_ROWS, _WIDTH = 8, 96


class _Rank:
    """A rank's use of its time, in shares."""

    def __init__(self, number: int, time_use: TimeUse) -> None:
        self.number, self.time_use = number, time_use
        self.seconds = sum(seconds for _, seconds in time_use.spots)
        shares: defaultdict[str, float] = defaultdict(float)
        for spot, seconds in time_use.spots:
            shares[spot.activity] += seconds / self.seconds
        self.input, self.messages = shares["input"], shares["message"]
        self.waiting = shares["collective"] + self.messages
        self.starved = min(time_use.starved / self.seconds, 1 - self.waiting)
        self.busy = 1 - self.waiting - self.starved


class _Finding(NamedTuple):
    cost: float
    """The share of the job's time that it accounts for."""
    text: str
    spots: Sequence[tuple[Spot, float]] = ()


def summarize(time_uses: Mapping[int, TimeUse], world_size: int) -> str:
    """Return each rank's share of time spent waiting, and a verdict."""
    ranks = [
        _Rank(rank, time_use)
        for rank, time_use in sorted(time_uses.items())
        if _is_enough(time_use)
    ]
    lines = []
    if ranks:
        seconds = statistics.median(rank.seconds for rank in ranks)
        lines += [f"Where the time went, in {seconds:.1f} s after start-up:", *_table(ranks), ""]
    if missing := set(range(world_size)) - time_uses.keys():
        lines += _wrap(f"Missing: no report came from {_name(missing)}.")
    if not ranks:
        short = (
            "too short to tell. That takes about ten steps that communicate through "
            "torch.distributed, and a second or two after start-up."
        )
        lines += _wrap(f"Verdict: {short if time_uses else 'none.'}")
        if repeated := _repeated_syncs(time_uses.values(), 0.0):
            lines += _wrap(f"Also: {repeated.text}")
        return "\n".join(lines)
    if brief := time_uses.keys() - {rank.number for rank in ranks}:
        lines += _wrap(f"Left out: {_name(brief)} ran or communicated too little to measure.")
    findings = _findings(ranks, complete=len(ranks) >= world_size)
    for place, finding in enumerate(findings):
        lines += _wrap(f"{'Also' if place else 'Verdict'}: {finding.text}")
        for spot, share in finding.spots:
            lines.append(f"  {share:4.0%}  {spot.file}, line {spot.line}, in {spot.function}")
            lines += [f"          {spot.text}"] if spot.text else []
            lines += [f"        mostly within {spot.within}"] if spot.within else []
    return "\n".join(lines)


def _is_enough(time_use: TimeUse) -> bool:
    long_enough = time_use.samples >= _LEAST_SAMPLES and time_use.rounds >= _LEAST_ROUNDS
    return long_enough and any(seconds > 0 for _, seconds in time_use.spots)


def _findings(ranks: list[_Rank], complete: bool) -> list[_Finding]:
    late, others = _split(ranks)
    found = [_straggler(late, others, complete)] if late else []
    # What even the slowest ranks lose is lost for another reason than their slowness.
    found += filter(None, [_slow_input(others), _shared_wait(late or ranks, ranks, complete)])
    waiting = _mean(rank.waiting for rank in late or ranks)
    found += filter(None, [_repeated_syncs([rank.time_use for rank in ranks], waiting)])
    return sorted(found, key=lambda finding: -finding.cost) or [_balanced(ranks, complete)]


def _split(ranks: list[_Rank]) -> tuple[list[_Rank], list[_Rank]]:
    """Return the ranks that have clearly more to do and wait less, and then the others."""
    samples = min(rank.time_use.samples for rank in ranks)
    # The more ranks there are, the further chance alone puts one of them from the rest.
    gap = max(_UNEVEN, math.sqrt(math.log(2 * len(ranks)) / samples) * 1.5)
    by_load = sorted(ranks, key=lambda rank: rank.busy)
    for usual in (by_load[(len(ranks) - 1) // 2], by_load[0]):
        excess = by_load[-1].busy - usual.busy
        bar = usual.busy + max(gap, excess * 0.75)
        late = [r for r in ranks if r.busy >= bar and r.waiting <= usual.waiting - gap / 2]
        if late:
            return late, [rank for rank in ranks if rank.busy < usual.busy + excess / 2]
    return [], ranks


def _straggler(late: list[_Rank], others: list[_Rank], complete: bool) -> _Finding:
    cost = _mean(rank.waiting for rank in others) - _mean(rank.waiting for rank in late)
    theirs, usual = _shares(late, _BUSY), _shares(others, _BUSY)
    extra = {spot: share - usual.get(spot, 0.0) for spot, share in theirs.items()}
    spots, who = _largest(extra), _name([rank.number for rank in late])
    them, their = ("it", "Its") if len(late) == 1 else ("them", "Their")
    if _mean(rank.input for rank in late) - _mean(rank.input for rank in others) > cost / 2:
        kind = f"the input, on {who}."
    elif len(late) > len(others):
        kind = f"uneven work. There is less to do on {_name([rank.number for rank in others])}."
        them, their = who, "The busier ranks'"
    else:
        kind = f"{'a straggler' if len(late) == 1 else 'stragglers'}, {who}."
    text = f"{kind} The others{'' if complete else ' in the table'} wait for {them}"
    text += f" for {cost:.0%} of the time."
    if not spots:
        return _Finding(cost, f"{text} No line stands out.")
    common = _by_line(usual) | {spot: usual.get(spot, 0.0) for spot in theirs if spot.within}
    if all(share < 2 * common.get(spot, 0.0) for spot, share in spots):
        if any(rank.messages > rank.waiting / 2 for rank in others):
            text += " They wait for messages: in a pipeline, move work out of the slowest stage."
        else:
            text += " All ranks run the lines below, so compare their batches and their hardware."
    return _Finding(cost, f"{text} {their} extra time is at:", spots)


def _slow_input(ranks: list[_Rank]) -> _Finding | None:
    if (cost := statistics.median(rank.input for rank in ranks)) < _COSTLY:
        return None
    text = (
        f"the input. A typical rank spends {cost:.0%} of its time getting the next batch. Load it "
        "ahead, as a DataLoader with more num_workers does, or make it cheaper:"
    )
    return _Finding(cost, text, _largest(_shares(ranks, ("input",))))


def _shared_wait(slowest: list[_Rank], ranks: list[_Rank], complete: bool) -> _Finding | None:
    """Explain the waiting that no rank is spared."""
    waiting = _mean(rank.waiting for rank in slowest)
    if (cost := waiting - _lost_to_crowding(ranks)) < _COSTLY:
        return None
    fact = f"{'Even the slowest' if len(slowest) < len(ranks) else 'A typical'} rank waits for "
    fact += f"{waiting:.0%} of its time"
    transfer = _transfer_share(ranks)
    if not complete:
        text = f"undecided. {fact}, for communication or for a rank that is not in the table."
    elif any(rank.time_use.queued for rank in ranks):
        text = (
            f"undecided. {fact}. But this backend only queues, so that includes the device's own "
            "work. A trace from torch.profiler tells the two apart."
        )
        cost = 0.0
    elif _mean(rank.messages for rank in slowest) > waiting / 2:
        text = (
            f"waits for messages. {fact}, mostly in sends and receives. That is a pipeline's "
            "bubble, which more micro-batches shrink, or else the transfers themselves."
        )
    elif transfer is not None and transfer > 0.6:
        text = (
            f"exposed communication. {fact}, and collectives take long even on the rank that "
            "arrives last. Send less, send less often, or overlap it with computation."
        )
    elif transfer is not None and transfer < 0.35:
        text = (
            f"ranks take turns at being late. {fact}, but collectives are quick on the rank that "
            "arrives last. Look for batches of uneven cost, garbage collection or a busy machine."
        )
    else:
        text = f"undecided. {fact}: for communication, or for ranks that are late in turn."
    return _Finding(cost, f"{text} The waits are at:", _largest(_shares(slowest, _WAITS)))


def _repeated_syncs(time_uses: Collection[TimeUse], waiting: float) -> _Finding | None:
    """This is counted, so it holds however fast the link is where the job was tried."""
    if len(time_uses) < 2 or (syncs := min(time_use.syncs for time_use in time_uses)) < 2:
        return None
    text = (
        f"repeated communication. DDP made {syncs} rounds of all-reduce for each optimizer step, "
        "where one would do. Run all micro-batches but the last under no_sync(). That must cover "
        "the forward pass as well as backward(), since DDP decides in the forward pass."
    )
    return _Finding(waiting * (1 - 1 / syncs), text)


def _lost_to_crowding(ranks: list[_Rank]) -> float:
    """A rank with no processor holds up its peers, and so do the backend's threads beside it."""
    return 2 * max(rank.starved for rank in ranks)


def _transfer_share(ranks: list[_Rank]) -> float | None:
    """The last rank to call a collective waits for nobody, so its time is the transfer's."""
    flights: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    for rank in ranks:
        for key, size, seconds in rank.time_use.flights:
            flights[key, size].append(seconds)
    whole = [times for (_, size), times in flights.items() if len(times) == size]
    total = sum(map(_mean, whole))
    return sum(map(min, whole)) / total if len(whole) >= _LEAST_ROUNDS and total > 0 else None


def _balanced(ranks: list[_Rank], complete: bool) -> _Finding:
    if not complete:
        return _Finding(0, "undecided. Nothing stands out on the ranks in the table.")
    crowded = _lost_to_crowding(ranks)
    by_wait = sorted(ranks, key=lambda rank: rank.waiting)
    least, most = by_wait[0], by_wait[len(ranks) * 9 // 10]
    if most.waiting - least.waiting - crowded > _UNEVEN and most.waiting - crowded > _COSTLY:
        return _Finding(
            0,
            f"undecided. Rank {least.number} waits less than other ranks, by a margin "
            "that may be chance. A longer run would tell.",
        )
    text = "balanced. No rank has clearly more to do"
    if starved := [rank for rank in ranks if rank.starved > 0.05]:
        text += (
            f". But the machine is busy: {_name([rank.number for rank in starved])} had no "
            f"processor for {_mean(rank.starved for rank in starved):.0%} of the time. That makes "
            "ranks wait for each other, and may hide another cause."
        )
    else:
        text += ", and no large share goes to the input or to communication."
    return _Finding(0, text)


def _shares(ranks: list[_Rank], activities: Collection[str]) -> dict[Spot, float]:
    shares: defaultdict[Spot, float] = defaultdict(float)
    for rank in ranks:
        for spot, seconds in rank.time_use.spots:
            if spot.activity in activities:
                shares[spot] += seconds / rank.seconds / len(ranks)
    return shares


def _largest(shares: Mapping[Spot, float]) -> list[tuple[Spot, float]]:
    """Return the few lines with most time, each with the library function that has most of that."""
    lines = _by_line(shares)
    ranked = sorted((spot for spot in lines if spot.line), key=lambda spot: -lines[spot])
    largest = []
    for line in ranked[:3]:
        if (share := lines[line]) >= max(0.02, lines[ranked[0]] / 4):
            part = max((s for s in shares if _line(s) == line), key=lambda spot: shares[spot])
            largest.append((part if shares[part] > share / 2 else line, share))
    return largest


def _by_line(shares: Mapping[Spot, float]) -> dict[Spot, float]:
    lines: defaultdict[Spot, float] = defaultdict(float)
    for spot, share in shares.items():
        lines[_line(spot)] += share
    return lines


def _line(spot: Spot) -> Spot:
    return spot._replace(within="")


def _table(ranks: list[_Rank]) -> list[str]:
    """Give like ranks one row, and be less particular until the rows are few."""
    for tolerance in (0.05, 0.1, 0.2, 0.35, 1.0):
        rows: list[list[_Rank]] = []
        for rank in sorted(ranks, key=lambda rank: rank.waiting):
            for row in rows:
                if max(rank.waiting - row[0].waiting, abs(rank.input - row[0].input)) <= tolerance:
                    row.append(rank)
                    break
            else:
                rows.append([rank])
            if len(rows) > _MOST_ROWS:
                break
        else:
            break
    names = [_name([rank.number for rank in row]) for row in rows]
    width = max(map(len, names))
    lines = [f"  {'':{width}}  waiting  input  other"]
    for name, row in zip(names, rows, strict=True):
        waiting, fetching = _mean(r.waiting for r in row), _mean(r.input for r in row)
        other = max(0.0, 1 - waiting - fetching)
        lines.append(f"  {name:{width}}  {waiting:7.0%}  {fetching:5.0%}  {other:5.0%}")
    return lines


def _name(ranks: Collection[int]) -> str:
    if len(name := name_ranks(ranks)) <= 48:
        return name
    return f"ranks {', '.join(map(str, sorted(ranks)[:4]))} and {len(ranks) - 4:,} more"


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(values)


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH)
