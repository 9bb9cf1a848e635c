"""The all-reduce that each rank runs, and the verdict on its results."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from everyrank._tools.doctor.report import Report, count, name_ranks
from everyrank.accelerator import current_device

_ELEMENTS = 1 << 18
_REPEATS = 5


@dataclass
class Result:
    sums: list[int] = field(default_factory=list)
    seconds: float = 0.0
    how: str = ""
    error: str | None = None


def all_reduce() -> Result:
    device, seconds, sums = current_device(), [], set()
    for _ in range(1 + _REPEATS):
        x = torch.full((_ELEMENTS,), dist.get_rank() + 1, dtype=torch.int32, device=device)
        began = time.perf_counter()
        dist.all_reduce(x)
        x[0].item()  # An accelerator's all-reduce returns before it has finished.
        seconds.append(time.perf_counter() - began)
        sums |= {int(x.min()), int(x.max())}
    typical = statistics.median(seconds[1:])  # The first also opens the connections.
    return Result(sorted(sums), typical, f"{device.type} with {dist.get_backend()}")


def judge(report: Report, results: list[Result]) -> None:
    size = len(results)
    expected = size * (size + 1) // 2
    errors, wrong = defaultdict(list), []
    for rank, result in enumerate(results):
        if result.error:
            errors[result.error].append(rank)
        elif result.sums != [expected]:
            wrong.append(rank)
    if errors:
        report.problem(
            "The ranks met, but their all-reduce failed. "
            + " ".join(f"On {name_ranks(ranks)}: {error}" for error, ranks in errors.items()),
            "Ranks connect to each other on any port, not only MASTER_PORT: let the firewall "
            "allow that, and set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that "
            "the machines share. On GPUs, NCCL_DEBUG=INFO says more.",
        )
    if wrong:
        report.problem(
            f"The all-reduce gave a wrong sum on {name_ranks(wrong)}: rank {wrong[0]} got "
            f"{results[wrong[0]].sums}, not {expected}.",
            "Don't train here. Suspect the links between devices: on NVIDIA GPUs, see whether "
            "NCCL_P2P_DISABLE=1 cures it.",
        )
    slowest = max(result.seconds for result in results)
    report.facts["All-reduce"] = (
        "failed"
        if errors or wrong
        else f"{count(size, 'rank')} on {results[0].how}: the sum is {expected}, as it should "
        f"be; {_ELEMENTS * 4 >> 20} MiB in {slowest * 1e3:.1f} ms"
    )
