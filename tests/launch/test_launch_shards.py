"""A tensor that is spread over the ranks never comes back as if it were whole."""

import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from everyrank import RankError, launch
from everyrank._launch.shipping import Call, save_call, save_result


@pytest.fixture
def sharded():
    def sharded():
        model = torch.nn.Linear(2, 4, bias=False)
        model.weight.data = torch.arange(8.0).view(4, 2)
        return fully_shard(model)

    return sharded


def test_a_sharded_state_dict_is_refused_and_the_advice_works(sharded):
    with pytest.raises(RankError, match=r"result\['weight'\], a DTensor.*full_state_dict=True"):
        launch(lambda: sharded().state_dict())
    options = StateDictOptions(full_state_dict=True)
    states = launch(lambda: get_model_state_dict(sharded(), options=options))
    assert [state["weight"].sum() for state in states] == [28, 28]


@pytest.mark.filterwarnings("ignore:Please use DTensor:FutureWarning")
def test_a_part_is_refused_wherever_it_is(sharded):
    def refusals():
        from torch.distributed._shard import sharded_tensor, sharding_spec

        model, mesh = sharded(), init_device_mesh("cpu", (2,))
        model(torch.ones(2)).sum().backward()
        (optimizer := torch.optim.Adam(model.parameters())).step()
        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        elsewhere = DTensor.from_local(torch.ones(1), DeviceMesh("cpu", [0]), [Replicate()])
        values = [
            optimizer.state_dict(),
            torch.nn.ParameterList([model.weight]),
            lambda weight=model.weight: weight,
            DTensor.from_local(torch.ones(1), mesh, [Partial()]),
            sharded_tensor.ones(spec, 4),
            elsewhere,
        ]
        saves = [lambda value=value: save_result(value, io.BytesIO(), []) for value in values]
        said = []
        for save in [*saves, lambda: save_call(Call(print, (model.weight,)), io.BytesIO())]:
            try:
                save()
            except pickle.PicklingError as error:
                said.append(str(error).partition(" to another process (this rank holds only")[0])
        return said

    assert launch(refusals)[1] == [
        "Can't send the result['state'][0]['exp_avg'], a DTensor,",
        "Can't send the result._parameters['0'], a DTensor,",
        "Can't send <lambda>()'s variable weight, a DTensor,",
        "Can't send the result, a DTensor,",
        "Can't send the result, a ShardedTensor,",
        "Can't send the result, a DTensor,",
        "Can't send argument 1, a DTensor,",
    ]


def test_what_a_rank_holds_whole_comes_back_as_a_plain_tensor(sharded):
    def whole():
        weight = sharded().weight
        unwaited = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        return weight.redistribute(placements=[Replicate()]), unwaited

    results = [*launch(whole)[1], launch(lambda: sharded().weight, world_size=1)[0]]
    assert [(type(each), each.sum()) for each in results] == [
        (torch.Tensor, n) for n in (28, 2, 28)
    ]
