"""Generate the records of a large hung job: tensor-parallel groups of 8, and data parallelism."""

from everyrank._guard.packing import pack
from everyrank._guard.saved import Records
from everyrank._trace.call_log import remembered
from everyrank._trace.records import Frame, Guard, Op, Series, Site, State, Terms, as_ranks


def _site(line: int, text: str, *guards: Guard) -> Site:
    loop = Guard("fixed loop", 10, "for step in range(1000)")
    stack = Frame("train.py", 90, "main()"), Frame("train.py", line, text, (loop, *guards))
    return Site("train.py", line, "all_reduce", text=text, stack=stack)


def hung_job(size: int, culprit: int) -> Records:
    """One rank makes an extra call on the default group, and all others come to wait for it."""
    world = Series("collective", "0", as_ranks(range(size)))
    rows = [Series("collective", f"{n + 1}", as_ranks(range(n, size, 8))) for n in range(8)]
    sites = [_site(11 + n, f"dist.all_reduce({x})") for n, x in enumerate(("h", "grad", "loss"))]
    extra = _site(15, "dist.all_reduce(peak)", Guard("if", 14, "if peak > limit"))
    states = {}
    for rank in range(size):
        first = rank - rank % 8
        own = Series("collective", f"{9 + rank // 8}", tuple(range(first, first + 8)))
        counts: dict[Series, int] = {}
        history = []
        for order in range(remembered(size) // 3 * 3 + 1):
            series, site = (own, rows[rank % 8], world)[order % 3], sites[order % 3]
            if rank == culprit and order == remembered(size) // 3 * 3:
                series, site = world, extra
            terms, index = Terms("all_reduce", (("float32", (64,)),)), counts.get(series, 0)
            history.append(Op("all_reduce", series, terms, series.ranks, site, index=index))
            history[-1].order, counts[series] = order, index + 1
        if rank // 8 != culprit // 8:  # Their own groups are whole, so they get one call further.
            series = rows[rank % 8]
            history.append(Op("all_reduce", series, terms, series.ranks, sites[1]))
            history[-1].index, history[-1].order = counts[series], len(history) - 1
            counts[series] += 1
        state = State(list(counts.items()), set(), waits=history[-1:], blocked_for=9)
        state.history, state.answers = history, 1
        states[rank] = pack(state)
    return Records("fault", size, states, {}, {})
