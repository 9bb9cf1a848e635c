"""Hugging Face's form, laid out as people have it, and broken as it gets broken."""

import sys

import cifar_forms as forms
import pytest

from everyrank.cifar import DataError, load_cifar10
from everyrank.cifar.data import formats
from everyrank.cifar.data.dataset import CLASSES

TEST = range(50, 60)


@pytest.mark.parametrize(
    "name", ["{}.parquet", "cifar10_{}.PARQUET", "{}/0000.parquet", "{}-00000-of-00001-9f.parquet"]
)
def test_the_folder_or_either_file_is_enough(tmp_path, name):
    folder = forms.parquet_tables(tmp_path, name)
    for path in (folder, folder / name.format("train"), folder / name.format("test")):
        forms.assert_is_the_tiny_set(load_cifar10(path))


def test_the_hubs_cache_of_links(tmp_path):
    repository = tmp_path / "datasets--uoft-cs--cifar10"
    (snapshot := repository / "snapshots/0b27/plain_text").mkdir(parents=True)
    blobs = forms.parquet_tables(tmp_path, "{}").rename(repository / "blobs")
    for split in ("train", "test"):
        blob = (blobs / split).rename(blobs / split.encode().hex())
        (snapshot / f"{split}-00000-of-00001.parquet").symlink_to(f"../../../blobs/{blob.name}")
    for path in (repository, snapshot / "test-00000-of-00001.parquet"):
        forms.assert_is_the_tiny_set(load_cifar10(path))
    forms.assert_is_the_tiny_set(load_cifar10(forms.pack(repository)))


def test_a_table_saved_again_with_plain_bytes_and_class_names(tmp_path):
    def write(rows):
        images = [forms.picture(forms.PIXELS[row]) for row in rows]
        labels = [CLASSES[forms.LABELS[row]] for row in rows]
        return forms.table(rows, names=None, img=None, image=images, label=labels)

    forms.assert_is_the_tiny_set(load_cifar10(forms.parquet_tables(tmp_path, write=write)))


def test_every_shard_must_be_there_once(tmp_path):
    (tmp_path / "test.parquet").write_bytes(forms.table(TEST))
    (tmp_path / "train-00000-of-00002.parquet").write_bytes(forms.table(range(0, 50, 2)))
    with pytest.raises(DataError, match="each of its 2 train tables once"):
        load_cifar10(tmp_path)
    (tmp_path / "train-00001-of-00002.parquet").write_bytes(forms.table(range(1, 50, 2)))
    forms.assert_is_the_tiny_set(load_cifar10(tmp_path))
    (tmp_path / "train-00001-of-00002 (1).parquet").write_bytes(forms.table(range(1, 50, 2)))
    with pytest.raises(DataError, match=r"once, but has: .* \(1\).parquet"):
        load_cifar10(tmp_path)


def test_another_sets_table_is_not_mixed_in(tmp_path):
    folder = forms.parquet_tables(tmp_path, "cifar10-{}.parquet")
    (folder / "svhn-train.parquet").write_bytes(forms.table(TEST))
    with pytest.raises(DataError, match="several data sets"):
        load_cifar10(folder)


BROKEN = {
    "has no test table": None,
    "test.parquet in .* not a CIFAR-10 table": forms.table(TEST)[:-99],
    "test.parquet in .* git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "columns are img, fine_label": forms.table(TEST, label=None, fine_label=range(10)),
    "classes are 0, 1, 2": forms.table(TEST, names=list("0123456789")),
    "row 0 has the label -1": forms.table(TEST, label=[-1] * 10),
    "row 9 has the label None": forms.table(TEST, label=[*range(9), None]),
    "row 0 holds no image": forms.table(TEST, img=[{"bytes": None, "path": "a.png"}] * 10),
    "row 0 of test.parquet in .* not a whole PNG": forms.table(TEST, img=[b"GIF"] * 10),
    "images are too large": forms.table(TEST, img=[bytes(2 << 20)] * 10),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_table_is_named(tmp_path, message):
    path = forms.parquet_tables(tmp_path, "{}.parquet") / "test.parquet"
    path.unlink()
    if BROKEN[message]:
        path.write_bytes(BROKEN[message])
    with pytest.raises(DataError, match=message):
        load_cifar10(tmp_path)


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MAX_IMAGES", 59)
    with pytest.raises(DataError, match="has 60,000"):
        load_cifar10(forms.parquet_tables(tmp_path))


def test_a_table_must_say_which_split_it_is(tmp_path):
    (path := tmp_path / "latest.parquet").write_bytes(forms.table(TEST))
    with pytest.raises(DataError, match="put train or test in its name"):
        load_cifar10(path)


def test_only_parquet_needs_pyarrow(tmp_path, monkeypatch):
    folder = forms.parquet_tables(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        load_cifar10(folder)
    forms.assert_is_the_tiny_set(load_cifar10(forms.binary_batches(tmp_path)))
