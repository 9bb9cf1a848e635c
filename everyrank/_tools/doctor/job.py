"""Inside a job: meet the other ranks, all-reduce, and have one of them report.

Findings travel through the store and not through collectives, so that they arrive when the
backend is what is broken, and so that a missing rank can be named.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from everyrank._base.channel import StoreChannel, wait_until
from everyrank._base.launchers import TORCHRUNS
from everyrank._launch.devices import Setup
from everyrank._tools.doctor import devices, trial
from everyrank._tools.doctor.bounded import within
from everyrank._tools.doctor.compare import Card, merge
from everyrank._tools.doctor.report import Report, gist
from everyrank.accelerator import Place, answers, find_address, find_place, join_group, open_store

_GRACE = 5.0  # Lets a backend's own timeout, which says more, come before ours.


def find(report: Report, join: bool) -> Place | None:
    """Return this process's place if a launcher started it, and report a past job's variables."""
    present = [name for name in TORCHRUNS if os.environ.get(name)]
    shown = ", ".join(f"{name}={os.environ[name]}" for name in present)
    unset = f"unset {' '.join(present)}"
    try:
        place = find_place()
    except ValueError as error:
        report.problem("The environment describes a job that can't exist.", str(error), blocks=True)
        return None
    if place and (join or "RANK" not in present or "TORCHELASTIC_RUN_ID" in os.environ):
        return place
    if join:
        report.problem(
            "--join was given, but RANK and WORLD_SIZE are not both set.",
            "Set them, with MASTER_ADDR and MASTER_PORT, for every rank.",
        )
    elif place:
        report.problem(
            f"The shell has {shown}, but torchrun didn't start this process. A program started "
            f"here takes itself for rank {place.rank} of {place.world_size}: it starts no ranks "
            "of its own, and waits for any others.",
            f"Run `{unset}`. If another launcher set them for a real job, pass --join.",
        )
    elif present:
        report.warn(
            f"The shell has {shown} outside a job. Programs that use init_process_group's "
            "env:// will read that.",
            f"Unless you mean it, run `{unset}`.",
        )
    return None


def run(report: Report, place: Place, address: str | None, timeout: float) -> int:
    setup = devices.choose(report, place)

    def reduce(store: dist.Store) -> trial.Result:
        assert setup is not None
        os.environ.update(setup.environ)
        join_group(place, setup.device, store, timedelta(seconds=timeout))
        result = trial.all_reduce()
        dist.destroy_process_group()
        return result

    report.facts["Rank"] = f"{place.rank} of {place.world_size}"
    try:
        host, port = find_address(place)
    except (RuntimeError, ValueError):
        host, port = "", 0
    if not 0 < port < 65536:
        given = (f"{name}={os.environ.get(name, '')}" for name in ("MASTER_ADDR", "MASTER_PORT"))
        report.problem(
            f"{' and '.join(given)} don't say where rank 0 is.",
            "Set them to rank 0's address and a free port, the same for every rank.",
        )
        return report.show()
    if place.rank == 0:
        _check_agent(report, host, port)
    card = _card(report, address, setup)
    try:
        store = within(timeout + _GRACE, lambda: _connect(place, timeout))
    except (OSError, RuntimeError, UnicodeError) as error:
        report.problem(
            f"Rank {place.rank} can't meet the others at {host}:{port}. {gist(error)}",
            "Check that rank 0 is running, that every machine can resolve and reach MASTER_ADDR "
            "(so it isn't localhost), that no other program has MASTER_PORT, and that the "
            "firewall allows it.",
        )
        return report.show()
    try:
        return confer(store, place, card, reduce, timeout)
    except (TimeoutError, dist.DistError) as error:
        report.problem(
            f"Rank {place.rank} reached {host}:{port}, then lost the job. {gist(error)}",
            "Read the output on rank 0's machine.",
        )
        return report.show()


def confer(
    store: dist.Store,
    place: Place,
    card: Card,
    reduce: Callable[[dist.Store], trial.Result],
    timeout: float,
) -> int:
    """Take this rank's part, and return the exit code, which is the same on every rank."""
    channel, ranks = StoreChannel(store), range(place.world_size)
    channel.post(f"{place.rank}.card", card)
    _wait(timeout, lambda: channel.has_all("card", ranks) or channel.has("roll"))
    # The first rank to stop waiting calls the roll for all, so that a latecomer can't split them.
    if not channel.has("roll"):
        channel.settle("roll", [rank for rank in ranks if channel.has(f"{rank}.card")])
    roll = channel.read("roll", list[int]) or []
    report = merge(channel.gather("card", roll, Card), place.world_size, timeout)
    report.facts["All-reduce"] = "not tried"

    if not report.blocked:
        try:
            result = within(timeout + _GRACE, lambda: reduce(dist.PrefixStore("group", store)))
        except Exception as error:
            result = trial.Result(error=gist(error))
        channel.post(f"{place.rank}.result", result)

    if place.rank == roll[0]:
        if not report.blocked:
            _wait(timeout + 2 * _GRACE, lambda: channel.has_all("result", roll))
            results = channel.gather("result", roll, trial.Result)
            lost = trial.Result(error="it died or froze.")
            trial.judge(report, [results.get(rank, lost) for rank in roll])
        channel.post("code", report.show())
    # torchrun kills every rank when one fails, so none may leave before the report is out.
    elif not _wait(2 * (timeout + 2 * _GRACE), lambda: channel.has("code")):
        raise TimeoutError(f"rank {roll[0]} never reported")
    code = channel.read("code", int) or 0
    others = roll[1:] if place.rank == roll[0] else []
    with contextlib.suppress(TimeoutError):
        within(2 * _GRACE, lambda: channel.leave(place.rank, others, _GRACE))
    return code


def _check_agent(report: Report, host: str, port: int) -> None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not answers(host, port):
        report.problem(
            f"torchrun serves the job's store, but not at {host}:{port}, where MASTER_ADDR and "
            "MASTER_PORT point. In a plain init_process_group every rank waits there for it.",
            "If the script or a wrapper sets them, as one written for mp.spawn does, have it keep "
            "torchrun's, with os.environ.setdefault. Otherwise pass torchrun a --local-addr.",
        )


def _card(report: Report, address: str | None, setup: Setup | None) -> Card:
    findings, device_id = report.findings, None
    if setup and setup.device.type == "cpu":  # Gloo would fail here and stall everywhere else.
        findings = [f._replace(blocks=f.blocks or f.stops_gloo) for f in findings]
    elif setup:
        device_id = devices.try_out(report, setup.device)
        # To NCCL, a device that ranks share on purpose is another one for each.
        device_id = device_id and device_id + setup.environ.get("NCCL_HOSTID", "")
    host = machine = socket.gethostname()
    with contextlib.suppress(OSError):
        machine += Path("/proc/sys/kernel/random/boot_id").read_text()
    return Card(
        host=host,
        machine=machine,
        address=address,
        device=str(setup.device) if setup else None,
        device_id=device_id,
        facts=report.facts,
        findings=findings,
    )


def _connect(place: Place, timeout: float) -> dist.Store:
    return dist.PrefixStore("doctor", open_store(place, timedelta(seconds=timeout)))


def _wait(seconds: float, done: Callable[[], bool]) -> bool:
    # A store whose machine has vanished never answers, whatever its timeout.
    return wait_until(lambda: within(seconds + _GRACE, done), seconds)
