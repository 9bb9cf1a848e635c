"""Which address Gloo would offer to other ranks."""

import contextlib
import ipaddress
import os
import socket

import psutil

from everyrank._tools.doctor.bounded import within
from everyrank._tools.doctor.report import Finding, Report


def check(report: Report) -> str | None:
    """Return that address, or None if ``GLOO_SOCKET_IFNAME`` leaves Gloo without one."""
    host, known = socket.gethostname(), _interfaces()
    choices = ", ".join(f"{name} ({address})" for name, address in known.items())
    fix = f"Unset it, or set it to one of this machine's: {choices}."
    address: str | None
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        address = known.get(chosen.split(",")[0])
        if not set(chosen.split(",")) <= set(known):
            address = None
            what = (
                f"GLOO_SOCKET_IFNAME={chosen} names an interface that is missing or has no "
                "address. launch sets its own, but under torchrun Gloo fails with 'Unable to "
                "find address'."
            )
            report.findings.append(Finding("Problem", what, fix, stops_gloo=True))
    elif (address := _resolve(host)) is None:
        address = "127.0.0.1"
        report.warn(
            f"The host name {host} doesn't resolve to an address of this machine. Gloo falls back "
            "to loopback, which serves one machine only, and torchrun may stall on the name.",
            f"Add {host} to /etc/hosts with this machine's address. For one machine, "
            "`torchrun --standalone --local-addr 127.0.0.1` needs no name.",
        )
    # NCCL takes prefixes, or exact names after "=", or exclusions after "^".
    if (nccl := os.environ.get("NCCL_SOCKET_IFNAME")) and not nccl.startswith("^"):
        parts = tuple(nccl.removeprefix("=").split(","))
        if not any(n in parts if nccl[0] == "=" else n.startswith(parts) for n in known):
            report.warn(
                f"NCCL_SOCKET_IFNAME={nccl} matches no interface, so NCCL can't start.", fix
            )
    report.facts["Host"] = f"{host} ({address or 'no address'})"
    return address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> dict[str, str]:
    found: dict[str, str] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in sorted(entries, key=lambda entry: entry.family):
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                found.setdefault(name, entry.address)
    return found


def _resolve(host: str) -> str | None:
    """Do as Gloo does: take the name's first address that a socket can be bound to."""
    try:
        answers = within(10, lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in answers:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return str(address[0])
    return None
