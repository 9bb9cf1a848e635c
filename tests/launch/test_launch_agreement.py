"""Whether two ranks' values are the same, judged without any rank."""

import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from everyrank._launch import agreement


@dataclass
class Hidden:
    secret: object = field(repr=False)


def spike(n, at, size, dtype=torch.float32):
    tensor = torch.zeros(size, dtype=dtype)
    tensor[at] = n
    return tensor


def stepped(n):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.full((2,), float(n))
    optimizer = torch.optim.SGD([weight], lr=0, momentum=0.5)
    optimizer.step()
    return optimizer


def normalised(n):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    model[0].running_mean[1] = n
    return model


def circular(n):
    items = [n]
    items.append(items)
    return items


DIFFERENCES = {
    "at [1000]: 0.0 and 1.0": lambda n: spike(n, 1000, 2000),
    "at [900, 7]: 0.0 and 1.0": lambda n: spike(n, (7, 900), (1000, 1000), torch.bfloat16).T,
    "at [1]: False and True": lambda n: spike(n, 2, 4, torch.bool)[::2],
    "as a whole: 1.0 and 1.000000001": lambda n: torch.tensor(1 + n * 1e-9, dtype=torch.float64),
    "at ['a'][1][5]: 0.0 and 1.0": lambda n: {"a": (np.nan, spike(n, 5, 9).numpy())},
    "at .secret[1]: 0.0 and 1.0": lambda n: Hidden(torch.tensor([np.nan, n])),
    "at .secret: list of 0 and list of 1": lambda n: Hidden([0] * n),
    "at .0.running_mean[1]: 0.0 and 1.0": normalised,
    "at .training: False and True": lambda n: torch.nn.Dropout().train(bool(n)),
    "at .state[<key 0>]['momentum_buffer'][0]: 0.0 and 1.0": stepped,
    "at .values()[0]: 1.0 and 2.0": lambda n: spike(n + 1, 3, 9).to_sparse(),
    "at .__closure__[0]: 0 and 1": lambda n: lambda: n,
    "at [0]: 0 and 1": circular,
    "as a whole: torch.float32 of shape (2000,) and torch.float32 of shape (2001,)": lambda n: (
        torch.zeros(2000 + n)
    ),
}


@pytest.mark.parametrize(("where", "make"), DIFFERENCES.items())
def test_equal_values_agree_and_a_difference_is_located(where, make):
    values = make(0), make(1)
    one, other = map(agreement.digests, values)
    assert one and one == agreement.digests(make(0))
    index = agreement.first_difference(one, other)
    assert agreement.describe(*(agreement.part(value, index) for value in values)) == where


def test_what_cannot_be_looked_into_agrees_with_nothing():
    items = (n for n in range(3))
    assert agreement.digests([items]) is None and next(items) == 0
    assert agreement.digests(Hidden(threading.Lock())) is None


def test_a_model_without_data_is_compared_by_its_shapes():
    one, same, other = (agreement.digests(torch.nn.Linear(2, n, device="meta")) for n in (2, 2, 3))
    assert one == same != other
