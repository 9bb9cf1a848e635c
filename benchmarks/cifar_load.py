"""Time the first load of CIFAR-10, which decodes it, and the second, which reads the cache.

EVERYRANK_CIFAR10=PATH make bench BENCH=cifar_load
"""

import os
import statistics
import sys
import tempfile
import time

import torch
from _report import machine, spread

from everyrank.cifar import DataError, load_cifar10
from everyrank.cifar.data import named_path
from everyrank.cifar.data.download import downloaded

ROUNDS = 3


def main() -> None:
    source = named_path() or downloaded()
    if source is None:
        print(
            "Not measured: there is no copy of CIFAR-10 to decode. Set EVERYRANK_CIFAR10 to an "
            "archive or a folder, or fetch one: python -m everyrank.cifar --download --max-steps 1"
        )
        return
    times: dict[str, list[float]] = {"first load": [], "second load": []}
    for _ in range(ROUNDS):
        loaded = []
        with tempfile.TemporaryDirectory() as cache:
            os.environ["EVERYRANK_CACHE"] = cache
            for samples in times.values():
                start = time.perf_counter()
                loaded.append(load_cifar10(source))
                samples.append(time.perf_counter() - start)
        first, second = loaded
        assert all(map(torch.equal, (*first.train, *first.test), (*second.train, *second.test)))

    images = len(first.train.labels) + len(first.test.labels)
    print(f"{first.name}, {images:,} images, from {source.name}. {machine()}")
    for name, samples in times.items():
        print(f"{name:12} {spread(samples, 2)} s")
    cold, warm = map(statistics.median, times.values())
    print(f"The second is {cold / warm:.0f} times as fast.")


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(f"error: {error}")
