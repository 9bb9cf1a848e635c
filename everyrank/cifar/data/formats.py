"""Decode the forms in which people have CIFAR-10: batches, image files and Parquet tables.

The tables are Hugging Face's form, with an encoded image and a label in each row.
"""

import hashlib
import io
import json
import pickle
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from .dataset import CLASSES, DataError, Dataset, Split, as_split
from .files import (
    BATCH_NAME,
    FORMS,
    KAGGLE,
    KAGGLE_FILES,
    MAX_TABLE_BYTES,
    SHARD,
    SPLITS,
    members,
    read,
    split_of,
    table_family,
    table_split,
)

_BATCHES = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
_PIXELS = 3 * 32 * 32
_MAX_BATCH_BYTES = 64 << 20
_MAX_IMAGE_BYTES = 1 << 20
_MAX_IMAGES = 120_000
NEEDS_PYARROW = "needs the optional package pyarrow: pip install pyarrow"
_LABELS = {name: label for label, full in enumerate(CLASSES) for name in (full, str(label))}

_Batch = tuple[np.ndarray, np.ndarray]


class _Picture(NamedTuple):
    """An encoded image. ``place`` is how an error names it."""

    split: str
    label: int
    place: str
    raw: bytes


def decode(source: Path, progress: bool) -> Dataset:
    """Read the archive or folder ``source``, which holds one copy of the data."""
    batches: dict[PurePosixPath, bytes] = {}
    tables: dict[PurePosixPath, bytes] = {}
    pictures: dict[PurePosixPath, _Picture] = {}
    copies = set()
    for member in members(source):
        path, split = member.path, split_of(member.path.parent.parent)
        if path.name in KAGGLE_FILES:
            raise DataError(f"{source} {KAGGLE}")
        if BATCH_NAME.fullmatch(path.name):
            copies.add((path.parent, path.suffix.lower()))
            batches[path.with_name(path.name.lower())] = read(source, member, _MAX_BATCH_BYTES)
        elif table_split(path):
            copies.add(table_family(path))
            tables[path] = read(source, member, MAX_TABLE_BYTES)
        elif path.suffix.lower() in (".png", ".jpg", ".jpeg") and split:
            copies.add((path.parents[2], "images"))
            label, raw = _label(source, path.parent), read(source, member, _MAX_IMAGE_BYTES)
            pictures[path] = _Picture(split, label, str(path), raw)
            if len(pictures) > _MAX_IMAGES:
                raise _too_many(source)
        if len(copies) > 1:
            raise DataError(f"{source} holds several data sets: put one in a folder of its own")

    if batches:
        return _from_batches(source, batches)
    if tables:
        return _from_pictures(source, _read_tables(source, tables), progress)
    if pictures:
        return _from_pictures(source, list(pictures.values()), progress)
    raise DataError(f"no CIFAR-10 in {source}: expected {FORMS}")


def _in_fixed_order(pixels: np.ndarray, labels: np.ndarray) -> Split:
    """The forms list their images in different orders, and a seed must mean one run in all."""
    pixels = np.ascontiguousarray(pixels)
    order = sorted(
        range(len(labels)), key=lambda n: (hashlib.sha256(pixels[n]).digest(), labels[n])
    )
    return as_split(pixels[order], labels[order])


def _label(source: Path, folder: PurePosixPath) -> int:
    if folder.name.lower() not in _LABELS:
        raise DataError(
            f"{folder} in {source} is not a CIFAR-10 class: "
            f"name the folders {', '.join(CLASSES)}, or 0 to 9"
        )
    return _LABELS[folder.name.lower()]


def _from_batches(source: Path, files: dict[PurePosixPath, bytes]) -> Dataset:
    first = next(iter(files))
    parse = _binary_batch if first.suffix else _python_batch
    batches = {}
    for name in _BATCHES:
        path = first.with_stem(name)
        if path not in files:
            raise DataError(f"{path} is missing from {source}: fetch the data again")
        try:
            rows, labels = batches[path] = parse(files.pop(path))
            if labels.dtype.kind not in "iu" or labels.shape != (len(rows),) or not len(rows):
                raise ValueError("it does not have one label for each image")
            if labels.min() < 0 or labels.max() >= len(CLASSES):
                raise ValueError("it has labels outside 0 to 9")
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(
                f"{path} in {source} is not a CIFAR-10 batch ({error}): fetch the data again"
            ) from None
    sizes = {path: len(labels) for path, (_, labels) in batches.items()}
    shortest = min(sizes, key=sizes.__getitem__)
    if sizes[shortest] != max(sizes.values()):
        raise DataError(
            f"{shortest} in {source} is cut short ({sizes[shortest]:,} images, where another "
            f"batch has {max(sizes.values()):,}): fetch the data again"
        )
    *train, test = batches.values()
    return Dataset(_join(train), _join([test]), "CIFAR-10")


def _join(batches: list[_Batch]) -> Split:
    rows, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
    return _in_fixed_order(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)


def _binary_batch(raw: bytes) -> _Batch:
    if len(raw) % (1 + _PIXELS):
        raise ValueError(f"{len(raw):,} bytes are not whole records of 3,073")
    records = np.frombuffer(raw, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:], records[:, 0]


class _Recorded:
    """Stands in for a NumPy callable in a pickle, and only remembers what it was given."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _from_buffer(pixels: bytes, dtype: _Recorded, shape: tuple[int, ...], order: str) -> _Recorded:
    """An array as pickle's protocol 5 writes it, recorded as the earlier protocols do."""
    array = _Recorded()
    array.state = (1, shape, dtype, order == "F", pixels)
    return array


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _BatchUnpickler(pickle.Unpickler):
    """Imports nothing, so that a batch cannot run code: not even NumPy's."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            if name in ("_reconstruct", "ndarray", "dtype"):
                return _Recorded
            if name == "_frombuffer":
                return _from_buffer
        if (module, name) == ("_codecs", "encode"):  # bytes, as Python 3 writes them for Python 2
            return _latin1
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")


def _python_batch(raw: bytes) -> _Batch:
    loaded = _BatchUnpickler(io.BytesIO(raw), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: v for key, v in loaded.items()}
    if not {"data", "labels"} <= batch.keys():
        raise ValueError('it has no "data" and "labels"')
    _, shape, dtype, fortran, pixels = batch["data"].state
    if dtype.args[0] not in ("u1", b"u1") or shape[1:] != (_PIXELS,):
        raise ValueError("its data are not rows of 3,072 bytes")
    rows = np.frombuffer(pixels, np.uint8).reshape(shape, order="F" if fortran else "C")
    if not all(type(label) is int for label in batch["labels"]):
        raise ValueError("its labels are not integers")
    return rows, np.array(batch["labels"])


def _too_many(source: Path) -> DataError:
    return DataError(f"{source} holds over {_MAX_IMAGES:,} images, where CIFAR-10 has 60,000")


def _from_pictures(source: Path, pictures: list[_Picture], progress: bool) -> Dataset:
    groups = {split: [p for p in pictures if p.split == split] for split in SPLITS}
    for split, group in groups.items():
        present = {picture.label for picture in group}
        if missing := [name for label, name in enumerate(CLASSES) if label not in present]:
            raise DataError(f"{source} has no {split} images of: {', '.join(missing)}")
    splits, formats = [], set()
    with tqdm(total=len(pictures), desc="decoding", unit=" images", disable=not progress) as bar:
        for group in groups.values():
            pixels = np.empty((len(group), 32, 32, 3), np.uint8)
            for row, picture in enumerate(group):
                pixels[row], kind = _pixels(source, picture)
                formats.add(kind)
                bar.update()
            splits.append(_in_fixed_order(pixels, np.array([picture.label for picture in group])))
    name = "CIFAR-10 (JPEG copy)" if "JPEG" in formats else "CIFAR-10"
    return Dataset(splits[0], splits[1], name)


def _pixels(source: Path, picture: _Picture) -> tuple[np.ndarray, str | None]:
    try:
        with Image.open(io.BytesIO(picture.raw), formats=("JPEG", "PNG")) as image:
            if image.size != (32, 32):
                problem = f"is {image.width}x{image.height} pixels, not 32x32"
            elif image.mode.startswith("I"):  # converting would clip it to white
                problem = "is 16-bit greyscale, not 8-bit colour"
            else:
                return np.asarray(image.convert("RGB")), image.format
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        problem = "is not a whole PNG or JPEG image"
    raise DataError(f"{picture.place} in {source} {problem}: replace or remove it")


def has_pyarrow() -> bool:
    return find_spec("pyarrow") is not None


def _read_tables(source: Path, files: dict[PurePosixPath, bytes]) -> list[_Picture]:
    if not has_pyarrow():
        raise DataError(f"{source} holds Parquet files, and reading them {NEEDS_PYARROW}")
    import pyarrow

    pictures: list[_Picture] = []
    for split in SPLITS:
        _check_whole(source, split, [path for path in files if table_split(path) == split])
    for path in sorted(files):
        raw = files.pop(path)
        if raw.startswith(b"version https://git-lfs"):
            raise DataError(f"{path} in {source} is only a Git LFS pointer: run git lfs pull")
        try:
            pictures += islice(_rows(path, raw), _MAX_IMAGES + 1 - len(pictures))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise DataError(
                f"{path} in {source} is not a CIFAR-10 table ({reason}): fetch the data again"
            ) from None
        if len(pictures) > _MAX_IMAGES:
            raise _too_many(source)
    return pictures


def _check_whole(source: Path, split: str, paths: list[PurePosixPath]) -> None:
    if not paths:
        raise DataError(f"{source} has no {split} table: put {split}-*.parquet beside the other")
    shards = [(int(m[1]), int(m[2])) for path in paths if (m := SHARD.search(path.name))]
    count = shards[0][1] if shards else 0
    if shards and (len(paths) != count or sorted(shards) != [(n, count) for n in range(count)]):
        raise DataError(
            f"{source} should have each of its {count} {split} tables once, but has: "
            + ", ".join(sorted(path.name for path in paths))
        )


def _rows(path: PurePosixPath, raw: bytes) -> Iterator[_Picture]:
    import pyarrow
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw), page_checksum_verification=True)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if sum(group.total_byte_size for group in groups) > MAX_TABLE_BYTES:
        raise ValueError("it is too large")
    columns = file.schema_arrow.names
    column = "img" if "img" in columns else "image"
    if not {column, "label"} <= set(columns):
        raise ValueError(f"its columns are {', '.join(columns)}, not img and label")
    if (names := _class_names(file.schema_arrow)) not in (None, CLASSES):
        raise ValueError(f"its classes are {', '.join(names or ())}")

    split = table_split(path)
    assert split is not None
    # A few rows at a time, and a running total: a value that repeats is stored only once.
    batches = file.iter_batches(64, columns=[column, "label"], use_threads=False)
    total = 0
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        image, label = row[column], row["label"]
        image = image.get("bytes") if isinstance(image, dict) else image
        if not isinstance(image, bytes):
            raise ValueError(f"row {number} holds no image")
        total += len(image)
        if len(image) > _MAX_IMAGE_BYTES or total > MAX_TABLE_BYTES:
            raise ValueError("its images are too large")
        if label in CLASSES:
            label = CLASSES.index(label)
        if type(label) is not int or not 0 <= label < len(CLASSES):
            raise ValueError(f"row {number} has the label {label!r}, not one of 0 to 9")
        yield _Picture(split, label, f"row {number} of {path}", image)


def _class_names(schema: Any) -> tuple[str, ...] | None:
    """Other data sets have ten classes of 32 by 32 images too, and only this tells them apart."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(str(name).lower() for name in features["label"]["names"])
    except (KeyError, TypeError, ValueError):
        return None
