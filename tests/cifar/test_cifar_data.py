"""Every form of the data gives the same tensors, and every broken one a clear error."""

import io
import pickle
import shutil
import tarfile
import zipfile

import cifar_forms as forms
import numpy as np
import pytest
import torch

from everyrank.cifar import DataError, lesson_data, load_cifar10
from everyrank.cifar.data import files, formats
from everyrank.cifar.data.generated import generate

FORMS = {
    "python": forms.python_batches,
    "binary": forms.binary_batches,
    "classes": forms.class_folders,
    "parquet": forms.parquet_tables,
}
VARIANTS = {
    "numbered classes": lambda parent: forms.class_folders(parent, "0123456789"),
    **{f"protocol {protocol}": forms.repickled(protocol) for protocol in (2, 3, 4, 5)},
}


@pytest.mark.parametrize("packing", [None, "gztar", "tar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tensors(tmp_path, form, packing):
    path = FORMS[form](tmp_path)
    data = load_cifar10(forms.pack(path, packing) if packing else path)
    forms.assert_is_the_tiny_set(data)
    assert data.name == "CIFAR-10"


@pytest.mark.parametrize("variant", VARIANTS)
def test_copies_that_people_have_saved_again(tmp_path, variant):
    forms.assert_is_the_tiny_set(load_cifar10(VARIANTS[variant](tmp_path)))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_letter_case_does_not_matter(tmp_path, form, packed):
    folder = FORMS[form](tmp_path)
    for path in sorted(folder.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    forms.assert_is_the_tiny_set(load_cifar10(forms.pack(folder) if packed else folder))


@pytest.mark.parametrize(
    ("path", "message"),
    [("~nosuchuser/x", "does not exist"), ("x" * 300, "x" * 300), ("/dev/zero", "is a device")],
)
def test_a_path_that_can_hold_no_data(path, message):
    with pytest.raises(DataError, match=message):
        load_cifar10(path)


def test_a_jpeg_copy_is_named_as_one(tmp_path):
    flat = np.broadcast_to(forms.PIXELS[:, :, :1, :1], forms.PIXELS.shape).copy()
    data = load_cifar10(forms.class_folders(tmp_path, suffix="jpg", pixels=flat))
    assert data.name == "CIFAR-10 (JPEG copy)"
    for image, label in zip(data.train.images.int().numpy(), data.train.labels, strict=True):
        assert min(np.abs(image - flat[5 * label + n]).max() for n in range(5)) <= 3


@pytest.mark.parametrize("below", [".", "data"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_folder_above_is_enough(tmp_path, form, packed, below):
    folder = FORMS[form](tmp_path / below)
    if packed:
        forms.pack(folder)
    forms.assert_is_the_tiny_set(load_cifar10(tmp_path))


def test_torchvisions_folder_with_its_archive_beside_it(tmp_path):
    forms.pack(forms.python_batches(tmp_path))
    forms.python_batches(tmp_path)
    forms.assert_is_the_tiny_set(load_cifar10(tmp_path))


@pytest.mark.parametrize("packed", [False, True])
def test_what_file_managers_leave_behind_is_ignored(tmp_path, packed):
    folder = forms.class_folders(tmp_path)
    for name in ("._0015.png", ".DS_Store", "Thumbs.db"):
        (folder / "train" / "cat" / name).write_bytes(b"not an image")
    forms.assert_is_the_tiny_set(load_cifar10(forms.pack(folder) if packed else folder))


def test_two_data_sets_are_not_chosen_between(tmp_path):
    forms.python_batches(tmp_path)
    forms.binary_batches(tmp_path)
    with pytest.raises(DataError, match=r"several data sets; name one: .*-bin, .*-py"):
        load_cifar10(tmp_path)


@pytest.mark.parametrize("packing", ["gztar", "tar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.9])
def test_an_archive_cut_short_is_named_and_leaves_nothing(tmp_path, cache, packing, kept):
    archive = forms.pack(forms.class_folders(tmp_path), packing)
    whole = archive.read_bytes()
    archive.write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(DataError, match=rf"{archive.name}.* cut short.*fetch it again"):
        load_cifar10(archive)
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_a_tar_cut_between_two_files_is_not_taken_for_a_smaller_set(tmp_path):
    archive = forms.pack(forms.class_folders(tmp_path), "tar")
    whole = archive.read_bytes()
    archive.write_bytes(whole[: whole.index(b"cifar10/train/truck/0049.png") - 1024])
    with pytest.raises(DataError, match="cut short"):
        load_cifar10(archive)


@pytest.mark.parametrize("packing", ["gztar", "zip"])
def test_one_changed_byte_in_an_archive_is_noticed(tmp_path, packing):
    archive = forms.pack(forms.binary_batches(tmp_path), packing)
    raw = bytearray(archive.read_bytes())
    raw[len(raw) // 4] ^= 1
    archive.write_bytes(raw)
    with pytest.raises(DataError, match="damaged"):
        load_cifar10(archive)


ROWS = forms.PIXELS[:10].reshape(10, -1)
SMALL = forms.picture(forms.PIXELS[0, :, :16])
DAMAGE = [
    ("python", "data_batch_3", None, "data_batch_3 is missing"),
    ("python", "test_batch", lambda raw: raw[:-99], "test_batch in .* not a CIFAR-10 batch"),
    ("python", "test_batch", lambda _: forms.python2_pickle(ROWS, [0]), "one label for each"),
    ("python", "test_batch", lambda _: forms.python2_pickle(ROWS, [10] * 10), "outside 0 to 9"),
    ("python", "test_batch", lambda _: pickle.dumps({"fine_labels": []}), 'no "data"'),
    ("binary", "test_batch.bin", None, "test_batch.bin is missing"),
    ("binary", "data_batch_2.bin", lambda raw: raw[:-1], "not whole records"),
    ("binary", "data_batch_2.bin", lambda raw: raw[:3073], "data_batch_2.bin in .* cut short"),
    ("binary", "data_batch_2.bin", lambda _: b"", "data_batch_2.bin in .* not a CIFAR-10 batch"),
    ("classes", "train/cat/0015.png", lambda raw: raw[:999], "0015.png in .* not a whole PNG"),
    ("classes", "train/cat/0015.png", lambda _: SMALL, "0015.png in .* 32x16 pixels"),
    ("classes", "test/cat/0053.png", None, "no test images of: cat"),
]


@pytest.mark.parametrize(("form", "name", "change", "message"), DAMAGE)
def test_a_broken_file_is_named(tmp_path, form, name, change, message):
    path = FORMS[form](tmp_path) / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(DataError, match=message):
        load_cifar10(tmp_path)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("python", "test_batch"),
        ("binary", "test_batch.bin"),
        ("classes", "test/cat/0053.png"),
        ("parquet", "plain_text/test-00000-of-00001.parquet"),
    ],
)
def test_a_file_treated_as_text_is_named(tmp_path, form, name):
    path = FORMS[form](tmp_path) / name
    raw = path.read_bytes()
    for mangled in (
        raw.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + raw,
        raw.decode("latin1").encode("utf-8"),
        raw.decode("latin1").encode("utf-16"),
        b"<html>503 Service Unavailable</html>",
    ):
        path.write_bytes(mangled)
        with pytest.raises(DataError, match=path.name):
            load_cifar10(tmp_path)


def test_a_folder_of_another_class_is_named(tmp_path):
    folder = forms.class_folders(tmp_path)
    shutil.copytree(folder / "train" / "cat", folder / "train" / "lynx")
    with pytest.raises(DataError, match=r"train/lynx in .* not a CIFAR-10 class"):
        load_cifar10(folder)


def test_a_batch_cannot_run_code(tmp_path):
    marker = tmp_path / "marker"

    class Touches:
        def __reduce__(self):
            return open, (str(marker), "w")

    folder = forms.python_batches(tmp_path)
    (folder / "data_batch_1").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(DataError, match="open, which is not allowed"):
        load_cifar10(folder)
    assert not marker.exists()


@pytest.mark.parametrize("packed", [False, True])
def test_kaggles_copy_cannot_be_scored(tmp_path, packed):
    (folder := tmp_path / "cifar-10").mkdir()
    (folder / "trainLabels.csv").write_text("id,label\n1,frog\n")
    with pytest.raises(DataError, match="test images have no labels"):
        load_cifar10(forms.pack(folder, "zip") if packed else folder)


def test_one_of_kaggles_archives_is_recognised(tmp_path):
    (path := tmp_path / "train.7z").write_bytes(b"7z")
    with pytest.raises(DataError, match="test images have no labels"):
        load_cifar10(path)


def test_one_batch_stands_for_its_set(tmp_path):
    forms.assert_is_the_tiny_set(load_cifar10(forms.python_batches(tmp_path) / "data_batch_2"))


@pytest.mark.parametrize(("packing", "name"), [("zip", "CIFAR.TGZ"), ("tar", "cifar (1).zip")])
def test_an_archive_is_known_by_its_content(tmp_path, packing, name):
    forms.pack(forms.binary_batches(tmp_path), packing).rename(tmp_path / name)
    forms.assert_is_the_tiny_set(load_cifar10(tmp_path))


@pytest.mark.parametrize("packing", ["tar", "zip"])
def test_an_archive_writes_nothing_wherever_its_names_point(tmp_path, cache, monkeypatch, packing):
    archive = forms.pack(forms.binary_batches(tmp_path / "below"), packing)
    monkeypatch.chdir(archive.parent)
    for name in ("../escaped", str(tmp_path / "escaped")):
        if packing == "zip":
            with zipfile.ZipFile(archive, "a") as packed:
                packed.writestr(name, b"")
        else:
            with tarfile.open(archive, "a") as packed:
                packed.addfile(tarfile.TarInfo(name), io.BytesIO())
    forms.assert_is_the_tiny_set(load_cifar10(archive))
    assert [*tmp_path.rglob("escaped"), *cache.parent.rglob("escaped")] == []


def test_a_link_in_an_archive_is_neither_followed_out_nor_dropped(tmp_path):
    image = forms.class_folders(tmp_path) / "train/cat/0015.png"
    image.symlink_to(image.rename(tmp_path / "outside.png"))
    with pytest.raises(DataError, match=r"0015.png.*a link to a file that is not in the archive"):
        load_cifar10(forms.pack(tmp_path / "cifar10"))


@pytest.mark.parametrize(
    ("form", "name", "size", "message"),
    [
        ("binary", "test_batch.bin", 65 << 20, "test_batch.bin in .* too large"),
        ("classes", "train/cat/0015.png", 2 << 20, "0015.png in .* too large"),
        ("parquet", "plain_text/test-00000-of-00001.parquet", 513 << 20, "parquet in .* too large"),
    ],
)
def test_an_oversized_file_is_refused(tmp_path, form, name, size, message):
    with (FORMS[form](tmp_path) / name).open("r+b") as file:
        file.truncate(size)
    with pytest.raises(DataError, match=message):
        load_cifar10(tmp_path)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(files, "_MAX_UNPACKED_BYTES", "far more than"), (formats, "_MAX_IMAGES", "has 60,000")],
)
def test_an_oversized_archive_is_refused(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 59)
    with pytest.raises(DataError, match=f"cifar10.tar.gz holds over .*{message}"):
        load_cifar10(forms.pack(forms.class_folders(tmp_path)))


def test_lessons_use_the_data_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYRANK_CIFAR10", str(forms.binary_batches(tmp_path)))
    forms.assert_is_the_tiny_set(lesson_data())


def test_lessons_do_not_replace_named_data_that_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYRANK_CIFAR10", str(tmp_path / "absent"))
    with pytest.raises(DataError, match=r"absent does not exist.*EVERYRANK_CIFAR10"):
        lesson_data()


def test_without_data_lessons_get_shapes_that_say_what_they_are():
    data = lesson_data()
    assert data.generated and data.name == "generated shapes"
    assert data.train.images.shape[1:] == (3, 32, 32) and data.train.images.dtype == torch.uint8
    # They take real learning: the nearest class mean does little better than guessing.
    train, test = (split.images.flatten(1).float() for split in (data.train, data.test))
    means = torch.stack([train[data.train.labels == label].mean(0) for label in range(10)])
    assert (torch.cdist(test, means).argmin(1) == data.test.labels).float().mean() < 0.2


def test_the_shapes_do_not_depend_on_the_global_seed():
    first = generate(20, 10)
    torch.rand(1)
    assert torch.equal(first.train.images, generate(20, 10).train.images)
