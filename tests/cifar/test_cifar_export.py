"""One call turns any export into a model, and no damaged file into other values."""

import dataclasses
import os
import zipfile

import pytest
import torch
from cifar_command import folder, run, weights  # noqa: F401

from everyrank.cifar import DataError, LeNet, load_cifar10, load_model
from everyrank.cifar._archive import DamagedError, load_verified
from everyrank.cifar.recipes import RECIPES

EXPERTS = "--moe --num-experts 2 4 --ep-world-size 2 --top-k 2 --mlp-type residual --min-capacity 9"


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_predicts_what_its_run_reported(recipe):
    report = run(f"--nproc 1 --recipe {recipe} --batch-size 10 --max-steps 2 --export model.pt")
    before = torch.get_rng_state()
    model, preprocess = load_model("model.pt")
    assert torch.equal(torch.get_rng_state(), before) and not model.training
    torch.testing.assert_close(model.state_dict(), weights("model.pt"), rtol=0, atol=0)
    images, labels = load_cifar10("data.tar.gz").test
    assert model(preprocess(images)).shape == (10, 10)
    predicted = RECIPES[recipe].predict(model, images).argmax(1).tolist()
    assert [report["confusion"][label].index(1) for label in labels] == predicted


def test_experts_come_back_with_their_routing():
    report = run(f"--nproc 2 {EXPERTS} --max-steps 2 --export model.pt")
    model, preprocess = load_model("model.pt")
    options = dataclasses.asdict(model.options) | {"ep_world_size": 2, "num_experts": [2, 4]}
    assert options == report["moe"]
    torch.testing.assert_close(model.state_dict(), weights("model.pt"), rtol=0, atol=0)
    assert model(preprocess(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))).shape == (1, 10)

    torch.save(dict(weights("model.pt")), "released.pt")  # with nothing but the tensors
    with pytest.raises(DataError, match="pass top_k=1 or top_k=2"):
        load_model("released.pt")
    assert load_model("released.pt", top_k=2)[0].options.top_k == 2


def test_other_files_are_named():
    torch.save(torch.nn.Linear(1, 1).state_dict(), "other.pt")
    torch.save(LeNet(), "pickled.pt")
    for path in ("other.pt", "pickled.pt", "data.tar.gz", os.devnull):
        with pytest.raises(DataError, match=f"{path} is damaged, or was not written by --export"):
            load_model(path)
    with pytest.raises(DataError, match="cannot read absent"):
        load_model("absent")


def test_no_flipped_bit_in_the_directory_loads_other_values(tmp_path):
    content, path = {"weight": torch.arange(1.0, 40.0)}, tmp_path / "saved.pt"
    torch.save(content, path)
    good, refused = path.read_bytes(), 0
    with zipfile.ZipFile(path) as archive:
        directory = range(8 * archive.start_dir, 8 * len(good))
    for bit in directory:
        damaged = bytearray(good)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert load_verified(path)["weight"].tolist() == content["weight"].tolist(), bit
        except DamagedError:
            refused += 1
    assert 0 < refused < len(directory)  # A flipped date, say, changes no value.
