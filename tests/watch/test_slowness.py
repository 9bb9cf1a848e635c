"""The summary of where a job's time went, as a function of how the ranks used their time."""

import random

import pytest

from everyrank._base.channel import FolderChannel
from everyrank._trace.slowness import summarize
from everyrank._trace.time_use import Flight, Spot, TimeUse

STEP = Spot("work", "train.py", "main", 10, "loss = model(x)")
EXTRA = Spot("work", "train.py", "log_images", 20, "save(images)")
LOAD = Spot("input", "data.py", "Images.__getitem__", 30, "return decode(path)")
WAIT = Spot("collective", "train.py", "main", 11, "loss.backward()")
RECEIVE = Spot("message", "train.py", "main", 12, "schedule.step(x)")


def time_use(wait=0.0, extra=0.0, load=0.0, receive=0.0, flights=(), samples=1000, **more):
    """Ten seconds, in these shares. The rest goes to the step."""
    shares = {WAIT: wait, EXTRA: extra, LOAD: load, RECEIVE: receive}
    shares[STEP] = 1 - sum(shares.values())
    spots = [(spot, 10 * share) for spot, share in shares.items() if share]
    flights = [Flight(key, 2, seconds) for key, seconds in enumerate(flights)]
    return TimeUse(samples, 100, spots, flights=flights, **more)


def said(*time_uses, size=None):
    return " ".join(summarize(dict(enumerate(time_uses)), size or len(time_uses)).split())


def test_a_straggler_is_named_with_the_line_of_its_extra_time_and_not_of_most_of_its_time():
    time_uses = [time_use(wait=0.3), time_use(wait=0.31), time_use(extra=0.3), time_use(wait=0.32)]
    assert summarize(dict(enumerate(time_uses)), 4) == (
        "Where the time went, in 10.0 s after start-up:\n"
        "                    waiting  input  other\n"
        "  rank 2                 0%     0%   100%\n"
        "  ranks 0, 1 and 3      31%     0%    69%\n"
        "\n"
        "Verdict: a straggler, rank 2. The others wait for it for 31% of the time. Its extra time "
        "is at:\n"
        "   30%  train.py, line 20, in log_images\n"
        "          save(images)"
    )


EVEN, IN_TURN = [0.05] * 10, [0.1, 0.001] * 5


@pytest.mark.parametrize(
    ("time_uses", "verdict"),
    [
        ([time_use(wait=0.03), time_use(wait=0.14)], "balanced."),
        ([time_use()], "balanced."),
        ([time_use(wait=0.4), time_use(load=0.4)], "the input, on rank 1."),
        ([time_use(load=0.5, wait=0.03)] * 2, "the input. A typical rank spends 50%"),
        ([time_use(load=0.5)], "the input."),
        ([time_use(wait=0.5, flights=EVEN)] * 2, "exposed communication."),
        (
            [time_use(0.5, flights=IN_TURN), time_use(0.5, flights=IN_TURN[::-1])],
            "ranks take turns",
        ),
        ([time_use(wait=0.5)] * 2, "undecided."),
        ([time_use(wait=0.9, flights=EVEN, queued=True)] * 2, "undecided."),
        (
            [time_use(wait=0.9, queued=True), time_use(0.4, extra=0.5, queued=True)],
            "a straggler, rank 1.",
        ),
        ([time_use(receive=0.4)] * 4, "waits for messages."),
        (
            [time_use(receive=0.6), time_use(receive=0.1), time_use(receive=0.6)],
            "a straggler, rank 1.",
        ),
        ([time_use(extra=0.5)] * 2 + [time_use(wait=0.5)] * 6, "stragglers, ranks 0 and 1."),
        ([time_use(wait=0.8)] + [time_use()] * 3, "uneven work. There is less to do on rank 0."),
        (
            [time_use(wait=0.6), time_use(wait=0.35), time_use(extra=0.6), time_use(0.6)],
            "a straggler, rank 2.",
        ),
        # A machine with too few processors: one rank is kept from running, and then all are.
        ([time_use(wait=0.45), time_use(wait=0.02, starved=4.5)], "balanced."),
        ([time_use(wait=0.4, starved=3, flights=EVEN)] * 2, "balanced."),
        ([time_use(wait=0.6, starved=2), time_use(extra=0.5, starved=2)], "a straggler, rank 1."),
        # So few samples can differ this much by chance, and yet they don't show a balance.
        ([time_use(wait=0.22, samples=35), time_use(samples=35)], "undecided."),
        ([time_use(wait=0.9, samples=10), time_use(samples=10)], "too short to tell."),
        ([TimeUse(), TimeUse()], "too short to tell."),
    ],
)
def test_the_verdict(time_uses, verdict):
    assert f"Verdict: {verdict}" in said(*time_uses)


def test_the_costliest_cause_comes_first_and_the_others_follow():
    summary = said(time_use(wait=0.2, load=0.5), time_use(extra=0.2, load=0.5))
    assert "Verdict: the input. " in summary and "Also: a straggler, rank 1." in summary
    assert "50% data.py, line 30, in Images.__getitem__ return decode(path)" in summary


def test_a_rank_that_is_slower_on_the_common_lines_is_not_blamed_for_code_of_its_own():
    hint = "compare their batches and their hardware"
    assert hint in said(time_use(wait=0.3), time_use())
    assert hint not in said(time_use(wait=0.3), time_use(extra=0.3))


def test_under_a_trainer_the_librarys_function_is_named_too():
    step, save = (STEP._replace(within=f"trainer.py, in {name}") for name in ("step", "save"))
    summary = said(
        TimeUse(1000, 100, [(step, 6), (WAIT, 4)]), TimeUse(1000, 100, [(step, 6), (save, 4)])
    )
    assert summary.endswith("loss = model(x) mostly within trainer.py, in save")
    assert "hardware" not in summary


def test_ranks_that_are_missing_may_be_the_cause():
    summary = said(*[time_use(wait=0.5, flights=EVEN)] * 2, TimeUse(), size=6)
    assert "Missing: no report came from ranks 3 to 5. Left out: rank 2 " in summary
    assert "Verdict: undecided." in summary
    assert "Verdict: undecided." in said(time_use(), size=2)
    assert said(size=2) == "Missing: no report came from ranks 0 and 1. Verdict: none."


@pytest.mark.parametrize("straggler", [None, 1234])
def test_thousands_of_noisy_ranks_fit_on_a_screen(straggler):
    noise, wait = random.Random(0), 0.1 if straggler is None else 0.5
    time_uses = {
        rank: time_use(max(0, noise.gauss(wait, 0.03)), samples=200) for rank in range(4096)
    }
    if straggler:
        time_uses[straggler] = time_use(extra=0.5, samples=200)
    summary = summarize(time_uses, 4096)
    assert f"Verdict: {'a straggler, rank 1234.' if straggler else 'balanced.'}" in summary
    assert len(summary.splitlines()) < 20 and max(map(len, summary.splitlines())) <= 100


def test_a_use_of_time_survives_a_channel(tmp_path):
    sent, channel = time_use(0.1, 0.2, 0.3, 0.1, EVEN, starved=1.0), FolderChannel(tmp_path)
    channel.post("0.time", sent)
    assert channel.read("0.time", TimeUse) == sent
