"""The random state that a launched function starts from, and leaves behind."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import mtrand


def reseed() -> None:
    """Real ranks start from different states, and a lesson that forgot to seed must show it."""
    random.seed()
    mtrand.set_bit_generator(np.random.MT19937())
    torch.default_generator.seed()


@contextlib.contextmanager
def own_random_state() -> Iterator[None]:
    """Start as a fresh rank does, and give the caller's generators back as they were."""
    python, pytorch = random.getstate(), torch.get_rng_state()
    bits, numpy = mtrand.get_bit_generator(), np.random.get_state(legacy=False)
    reseed()
    try:
        yield
    finally:
        random.setstate(python)
        mtrand.set_bit_generator(bits)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)
