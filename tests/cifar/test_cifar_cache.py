"""Data is decoded once, and the cache never changes what is loaded."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import cifar_forms as forms
import numpy as np
import pytest

from everyrank.cifar import data as _data
from everyrank.cifar import lesson_data, load_cifar10
from everyrank.cifar._cli import main
from everyrank.cifar.data import cache as _cache


@pytest.fixture
def decodings(monkeypatch):
    sources, decode = [], _data.decode

    def counted(source, progress):
        sources.append(source)
        return decode(source, progress)

    monkeypatch.setattr(_data, "decode", counted)
    return sources


def test_loads_at_once_and_later_decode_once(tmp_path, decodings):
    archive = forms.pack(forms.class_folders(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load_cifar10, [archive] * 4))
    for data in [*loaded, load_cifar10(archive)]:
        forms.assert_is_the_tiny_set(data)
    assert decodings == [archive]


def test_the_stored_format(tmp_path, cache):
    load_cifar10(folder := forms.binary_batches(tmp_path))
    (entry,) = cache.glob("decoded-v2-*.npz")
    with np.load(entry, allow_pickle=False) as stored:
        assert (stored["version"], stored["name"]) == (2, "CIFAR-10")
        assert stored["source"] == str(folder.resolve())
        assert np.array_equal(
            stored["train_pixels"], forms.PIXELS[forms.TRAIN].transpose(0, 2, 3, 1)
        )
        assert np.array_equal(stored["test_labels"], forms.LABELS[forms.TEST])


def test_a_changed_source_is_decoded_again(tmp_path):
    folder = forms.class_folders(tmp_path)
    load_cifar10(folder)
    (folder / "train/airplane/0000.png").write_bytes(forms.picture(forms.PIXELS[57]))
    assert any(np.array_equal(x, forms.PIXELS[57]) for x in load_cifar10(folder).train.images)
    (folder / "train/airplane/0001.png").unlink()
    assert len(load_cifar10(folder).train.labels) == 49


def test_a_changed_table_is_decoded_again_but_a_new_report_changes_nothing(tmp_path, decodings):
    folder = forms.parquet_tables(tmp_path, "{}.parquet")
    load_cifar10(folder)
    (folder / "report.json").write_text("{}")
    load_cifar10(folder)
    assert len(decodings) == 1
    (folder / "train.parquet").write_bytes(forms.table(range(49)))
    assert len(load_cifar10(folder).train.labels) == 49


def test_a_damaged_entry_is_replaced(tmp_path, cache):
    folder = forms.binary_batches(tmp_path)
    load_cifar10(folder)
    (entry,) = cache.glob("*.npz")
    whole = entry.read_bytes()
    header, directory = whole.rindex(b"\x93NUMPY", 0, len(whole) // 2), whole.index(b"PK\x01\x02")
    places = [len(whole) // 2, *range(header, header + 80, 2), *range(directory, directory + 12)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    shrunk = whole.replace(b"(50, 32, 32, 3)", b"(40, 32, 32, 3)")
    for damaged in (b"", whole[: len(whole) // 2], shrunk, *flipped):
        entry.write_bytes(damaged)
        forms.assert_is_the_tiny_set(load_cifar10(folder))


def test_an_entry_of_another_version_is_not_read(tmp_path, cache, decodings):
    folder = forms.binary_batches(tmp_path)
    load_cifar10(folder)
    (entry,) = cache.glob("*.npz")
    with np.load(entry) as stored:
        arrays = dict(stored)
    np.savez(entry, **arrays | {"version": 3})
    load_cifar10(folder)
    assert len(decodings) == 2


def test_an_unwritable_cache_only_warns(tmp_path, cache, capsys):
    cache.write_text("a file where the folder should be")
    forms.assert_is_the_tiny_set(load_cifar10(forms.binary_batches(tmp_path)))
    assert "set EVERYRANK_CACHE" in capsys.readouterr().err


def test_a_full_disk_leaves_no_part_of_an_entry(tmp_path, cache, monkeypatch, capsys):
    def fills_up(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fills_up)
    forms.assert_is_the_tiny_set(load_cifar10(forms.binary_batches(tmp_path)))
    assert "No space left" in capsys.readouterr().err
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_lessons_take_only_a_complete_set_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(_data, "generate", lambda: "shapes")
    load_cifar10(forms.binary_batches(tmp_path))
    assert lesson_data() == "shapes"
    monkeypatch.setattr(_cache, "is_complete", lambda data: True)
    forms.assert_is_the_tiny_set(lesson_data())
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    assert lesson_data() == "shapes"


@pytest.fixture
def tiny_is_complete(monkeypatch):
    monkeypatch.setattr(_cache, "is_complete", lambda data: True)
    monkeypatch.setattr(_data, "generate", lambda: "shapes")


def test_nobody_picks_one_of_several_data_sets(tmp_path, tiny_is_complete, capsys):
    true, shuffled = forms.binary_batches(tmp_path), forms.class_folders(tmp_path)
    for old, new in [("cat", "swap"), ("dog", "cat"), ("swap", "dog")]:
        (shuffled / "train" / old).rename(shuffled / "train" / new)
    load_cifar10(shuffled), load_cifar10(true)
    assert main(["--nproc", "1"]) == 1
    error = capsys.readouterr().err
    assert str(true) in error and str(shuffled) in error and "--data" in error
    assert lesson_data() == "shapes"
    assert str(shuffled) in capsys.readouterr().err


def test_copies_of_one_data_set_are_no_choice(tmp_path, tiny_is_complete):
    copies = [forms.binary_batches(tmp_path), forms.class_folders(tmp_path)]
    for copy in copies:
        load_cifar10(copy)
    forms.assert_is_the_tiny_set(data := lesson_data())
    assert data.source in map(str, copies)


def test_the_only_set_is_named_for_what_it_now_is(tmp_path, cache, tiny_is_complete):
    load_cifar10(folder := forms.class_folders(tmp_path))
    (folder / "train/airplane/0001.png").unlink()
    data = lesson_data()
    assert (data.source, len(data.train.labels)) == (str(folder), 49)

    shutil.rmtree(folder)
    (entry,) = cache.glob("*.npz")
    assert lesson_data().source == f"{entry} (a decoded copy of {folder}, which is gone)"

    with np.load(entry) as stored:  # as release 0.1.0 wrote it
        arrays = {name: stored[name] for name in stored if name != "source"}
    np.savez(entry, **arrays)
    data = lesson_data()
    assert (data.source, len(data.train.labels)) == (f"{entry} (a decoded copy)", 49)
