"""A tiny data set, written in each of the forms in which people have CIFAR-10."""

import hashlib
import io
import json
import pickle
import shutil
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image

from everyrank.cifar.data.dataset import CLASSES

BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
PER_BATCH = 10

# Sorted by class, the only order that class folders can express. No two planes are alike, so a
# swap of channels or axes shows.
LABELS = np.concatenate([np.arange(10).repeat(5), np.arange(10)])
PIXELS = np.random.default_rng(0).integers(256, size=(60, 3, 32, 32), dtype=np.uint8)


def loaded_order(rows):
    def key(row):
        return hashlib.sha256(PIXELS[row].transpose(1, 2, 0).tobytes()).digest()

    return sorted(rows, key=key)


TRAIN, TEST = loaded_order(range(50)), loaded_order(range(50, 60))


def assert_is_the_tiny_set(data):
    for split, rows in ((data.train, TRAIN), (data.test, TEST)):
        torch.testing.assert_close(split.images, torch.from_numpy(PIXELS[rows]), rtol=0, atol=0)
        torch.testing.assert_close(split.labels, torch.tensor(LABELS[rows].tolist()))
    assert data.classes == CLASSES
    assert not data.generated


def _batches():
    rows, labels = PIXELS.reshape(6, PER_BATCH, -1), LABELS.reshape(6, PER_BATCH)
    return zip(BATCHES, rows, labels.tolist(), strict=True)


def python2_pickle(rows, labels):
    """The opcodes of the official batches. Python 3 cannot write Python 2's strings."""

    def string(raw):
        return b"T" + struct.pack("<i", len(raw)) + raw

    def whole(number):
        return b"J" + struct.pack("<i", number)

    dtype = b"cnumpy\ndtype\n" + string(b"u1") + b"K\x00K\x01\x87R"
    dtype += b"(K\x03" + string(b"|") + b"NNN" + whole(-1) + whole(-1) + b"K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85"
    array += string(b"b") + b"\x87R(K\x01" + b"".join(map(whole, rows.shape)) + b"\x86"
    array += dtype + b"\x89" + string(rows.tobytes()) + b"tb"
    listed = b"](" + b"".join(map(whole, labels)) + b"e"
    return b"\x80\x02}(" + string(b"data") + array + string(b"labels") + listed + b"u."


def python_batches(parent, dumps=python2_pickle):
    folder = parent / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    (folder / "readme.html").write_text("<p>Not a batch.</p>")
    for name, rows, labels in _batches():
        (folder / name).write_bytes(dumps(rows, labels))
    return folder


def repickled(protocol):
    def dumps(rows, labels):
        return pickle.dumps({"data": rows, "labels": labels}, protocol)

    return lambda parent: python_batches(parent, dumps)


def binary_batches(parent):
    folder = parent / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for name, rows, labels in _batches():
        records = (bytes([label]) + row.tobytes() for label, row in zip(labels, rows, strict=True))
        (folder / f"{name}.bin").write_bytes(b"".join(records))
    return folder


def picture(pixels, suffix="png"):
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, {"jpg": "JPEG", "png": "PNG"}[suffix])
    return file.getvalue()


def class_folders(parent, names=CLASSES, suffix="png", pixels=PIXELS):
    folder = parent / "cifar10"
    for index, (image, label) in enumerate(zip(pixels, LABELS, strict=True)):
        path = folder / ("train" if index < 50 else "test") / names[label] / f"{index:04}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(image, suffix))
    return folder


def table(rows, names=CLASSES, **changes):
    """A Parquet file of these images. A column changed to None is left out."""
    images = [{"bytes": picture(PIXELS[row]), "path": None} for row in rows]
    columns = {"img": images, "label": LABELS[list(rows)]} | changes
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    kept = {name: column for name, column in columns.items() if column is not None}
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(kept, metadata=about if names else None), file)
    return file.getvalue()


def parquet_tables(parent, name="plain_text/{}-00000-of-00001.parquet", write=table):
    folder = parent / "cifar10"
    # Backwards: the result must not depend on the order of the rows.
    for split, rows in (("train", range(49, -1, -1)), ("test", range(59, 49, -1))):
        path = folder / name.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(write(rows))
    return folder


def pack(folder, kind="gztar"):
    """Replace ``folder`` by an archive of it."""
    archive = shutil.make_archive(str(folder), kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.parent / archive
