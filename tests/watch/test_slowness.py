"""The summary of where a job's time went, as a function of the ranks' paces."""

import random

import pytest

from everyrank._watch.channel import FolderChannel
from everyrank._watch.judge.slowness import summarize
from everyrank._watch.pace import Flight, Pace, Spot

STEP = Spot("work", "train.py", "main", 10, "loss = model(x)")
EXTRA = Spot("work", "train.py", "log_images", 20, "save(images)")
LOAD = Spot("input", "data.py", "Images.__getitem__", 30, "return decode(path)")
WAIT = Spot("collective", "train.py", "main", 11, "loss.backward()")
RECEIVE = Spot("message", "train.py", "main", 12, "schedule.step(x)")


def pace(wait=0.0, extra=0.0, load=0.0, receive=0.0, flights=(), samples=1000, **more):
    """Ten seconds, in these shares. The rest goes to the step."""
    shares = {WAIT: wait, EXTRA: extra, LOAD: load, RECEIVE: receive}
    shares[STEP] = 1 - sum(shares.values())
    spots = [(spot, 10 * share) for spot, share in shares.items() if share]
    flights = [Flight(key, 2, seconds) for key, seconds in enumerate(flights)]
    return Pace(samples, 100, spots, flights=flights, **more)


def said(*paces, size=None):
    return " ".join(summarize(dict(enumerate(paces)), size or len(paces)).split())


def test_a_straggler_is_named_with_the_line_of_its_extra_time_and_not_of_most_of_its_time():
    paces = [pace(wait=0.3), pace(wait=0.31), pace(extra=0.3), pace(wait=0.32)]
    assert summarize(dict(enumerate(paces)), 4) == (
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
    ("paces", "verdict"),
    [
        ([pace(wait=0.03), pace(wait=0.14)], "balanced."),
        ([pace()], "balanced."),
        ([pace(wait=0.4), pace(load=0.4)], "the input, on rank 1."),
        ([pace(load=0.5, wait=0.03)] * 2, "the input. A typical rank spends 50%"),
        ([pace(load=0.5)], "the input."),
        ([pace(wait=0.5, flights=EVEN)] * 2, "exposed communication."),
        ([pace(0.5, flights=IN_TURN), pace(0.5, flights=IN_TURN[::-1])], "ranks take turns"),
        ([pace(wait=0.5)] * 2, "undecided."),
        ([pace(wait=0.9, flights=EVEN, queued=True)] * 2, "undecided."),
        ([pace(wait=0.9, queued=True), pace(0.4, extra=0.5, queued=True)], "a straggler, rank 1."),
        ([pace(receive=0.4)] * 4, "waits for messages."),
        ([pace(receive=0.6), pace(receive=0.1), pace(receive=0.6)], "a straggler, rank 1."),
        ([pace(extra=0.5)] * 2 + [pace(wait=0.5)] * 6, "stragglers, ranks 0 and 1."),
        ([pace(wait=0.8)] + [pace()] * 3, "uneven work. There is less to do on rank 0."),
        ([pace(wait=0.6), pace(wait=0.35), pace(extra=0.6), pace(0.6)], "a straggler, rank 2."),
        # A machine with too few processors: one rank is kept from running, and then all are.
        ([pace(wait=0.45), pace(wait=0.02, starved=4.5)], "balanced."),
        ([pace(wait=0.4, starved=3, flights=EVEN)] * 2, "balanced."),
        ([pace(wait=0.6, starved=2), pace(extra=0.5, starved=2)], "a straggler, rank 1."),
        # So few samples can differ this much by chance, and yet they don't show a balance.
        ([pace(wait=0.22, samples=35), pace(samples=35)], "undecided."),
        ([pace(wait=0.9, samples=10), pace(samples=10)], "too short to tell."),
        ([Pace(), Pace()], "too short to tell."),
    ],
)
def test_the_verdict(paces, verdict):
    assert f"Verdict: {verdict}" in said(*paces)


def test_the_costliest_cause_comes_first_and_the_others_follow():
    summary = said(pace(wait=0.2, load=0.5), pace(extra=0.2, load=0.5))
    assert "Verdict: the input. " in summary and "Also: a straggler, rank 1." in summary
    assert "50% data.py, line 30, in Images.__getitem__ return decode(path)" in summary


def test_a_rank_that_is_slower_on_the_common_lines_is_not_blamed_for_code_of_its_own():
    hint = "compare their batches and their hardware"
    assert hint in said(pace(wait=0.3), pace())
    assert hint not in said(pace(wait=0.3), pace(extra=0.3))


def test_under_a_trainer_the_librarys_function_is_named_too():
    step, save = (STEP._replace(within=f"trainer.py, in {name}") for name in ("step", "save"))
    summary = said(Pace(1000, 100, [(step, 6), (WAIT, 4)]), Pace(1000, 100, [(step, 6), (save, 4)]))
    assert summary.endswith("loss = model(x) mostly within trainer.py, in save")
    assert "hardware" not in summary


def test_ranks_that_are_missing_may_be_the_cause():
    summary = said(*[pace(wait=0.5, flights=EVEN)] * 2, Pace(), size=6)
    assert "Missing: no report came from ranks 3 to 5. Left out: rank 2 " in summary
    assert "Verdict: undecided." in summary
    assert "Verdict: undecided." in said(pace(), size=2)
    assert said(size=2) == "Missing: no report came from ranks 0 and 1. Verdict: none."


@pytest.mark.parametrize("straggler", [None, 1234])
def test_thousands_of_noisy_ranks_fit_on_a_screen(straggler):
    noise, wait = random.Random(0), 0.1 if straggler is None else 0.5
    paces = {rank: pace(max(0, noise.gauss(wait, 0.03)), samples=200) for rank in range(4096)}
    if straggler:
        paces[straggler] = pace(extra=0.5, samples=200)
    summary = summarize(paces, 4096)
    assert f"Verdict: {'a straggler, rank 1234.' if straggler else 'balanced.'}" in summary
    assert len(summary.splitlines()) < 20 and max(map(len, summary.splitlines())) <= 100


def test_a_pace_survives_a_channel(tmp_path):
    sent, channel = pace(0.1, 0.2, 0.3, 0.1, EVEN, starved=1.0), FolderChannel(tmp_path)
    channel.post("0.pace", sent)
    assert channel.read("0.pace", Pace) == sent
