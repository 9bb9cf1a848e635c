"""Merge what each rank of a job found, and find what shows only between ranks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypedDict

from everyrank._tools.doctor.network import is_loopback
from everyrank._tools.doctor.report import Finding, Report, name_ranks


class Card(TypedDict):
    """What a rank tells the others about itself."""

    host: str
    machine: str
    """Unlike a host name, this differs between machines cloned from one image."""
    address: str | None
    device: str | None
    device_id: str | None
    facts: dict[str, str]
    findings: list[Finding]


def merge(cards: dict[int, Card], world_size: int, timeout: float) -> Report:
    def group(key: Callable[[Card], Any]) -> dict[Any, list[int]]:
        ranks = defaultdict(list)
        for rank, card in sorted(cards.items()):
            if (value := key(card)) is not None:
                ranks[value].append(rank)
        return ranks

    def spell(groups: dict[Any, list[int]]) -> str:
        return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups.items())

    def fact(name: str) -> dict[Any, list[int]]:
        return group(lambda card: card["facts"].get(name))

    report = Report(table=[["Rank", "Host", "Address", "Device", "PyTorch", "Python"]])
    found = defaultdict(list)
    for rank, card in sorted(cards.items()):
        where = [card["host"], card["address"] or "none", card["device"] or "none"]
        report.table.append([str(rank), *where, card["facts"]["PyTorch"], card["facts"]["Python"]])
        for finding in card["findings"]:
            found[finding].append(rank)
    for finding, ranks in found.items():
        report.findings.append(finding._replace(what=f"On {name_ranks(ranks)}: {finding.what}"))
    for name in ("everyrank", "System", "Backends", "Devices", "Driver", "Groups"):
        if values := fact(name):
            alike = len(next(iter(values.values()))) == len(cards)
            report.facts[name] = next(iter(values)) if alike else spell(values)

    if missing := set(range(world_size)) - set(cards):
        report.problem(
            f"Of {world_size} ranks, {name_ranks(missing)} didn't arrive within {timeout:g} s.",
            "Read the output on their machines: they crashed, never started, or can't reach "
            "MASTER_ADDR and MASTER_PORT. If they are only slow to start, raise --timeout.",
            blocks=True,
        )
    for name in ("PyTorch", "Python", "everyrank", "Driver"):
        if len(values := fact(name)) > 1:
            (report.problem if name == "PyTorch" else report.warn)(
                f"{name} versions differ: {spell(values)}.",
                "Install the same version on every machine.",
            )
    if len(types := group(lambda card: card["device"] and card["device"].split(":")[0])) > 1:
        report.problem(
            f"Ranks chose different types of device, whose backends can't meet: {spell(types)}.",
            "Give every rank an accelerator of one type, or set EVERYRANK_DEVICE=cpu for all.",
            blocks=True,
        )
    for ranks in group(lambda c: c["device_id"] and (c["machine"], c["device_id"])).values():
        if len(ranks) > 1:
            report.problem(
                f"One device on {cards[ranks[0]]['host']} is shared by {name_ranks(ranks)}. NCCL "
                "refuses that with 'Multiple Ranks are using the same GPU/Partition', or in older "
                "versions 'Duplicate GPU detected'.",
                "Start one torchrun on each machine, with no more ranks than it has devices, or "
                "give each its own CUDA_VISIBLE_DEVICES. Other launchers must set LOCAL_RANK.",
                blocks=True,
            )
    hidden = [rank for rank, c in cards.items() if c["address"] and is_loopback(c["address"])]
    if hidden and len(group(lambda card: card["machine"])) > 1:
        # NCCL finds its own interface, so there this harms only a group that uses Gloo.
        (report.problem if "cpu" in types else report.warn)(
            f"The job spans machines, but on {name_ranks(hidden)} Gloo listens on loopback, "
            "which no other machine can reach. It takes the address of GLOO_SOCKET_IFNAME, or "
            "else that of the host name.",
            "Set GLOO_SOCKET_IFNAME on each machine to its interface on the shared network "
            "(`ip -brief address` lists them), or correct the host name's line in /etc/hosts.",
        )
    return report
