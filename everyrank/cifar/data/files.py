"""Find the data under a path and walk its files, packed or not. Nothing is ever extracted."""

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from .dataset import DataError

_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".tar.bz2", ".tar.xz", ".zip")
SPLITS = ("train", "test")
_MAX_UNPACKED_BYTES = 2 << 30
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
MAX_TABLE_BYTES = 512 << 20
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test)(?![a-z])")
SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?", re.IGNORECASE)
FORMS = (
    "data_batch_1 to 5 with test_batch, train and test Parquet files, "
    "or train/<class>/ and test/<class>/ folders of PNG or JPEG images"
)
KAGGLE_FILES = ("trainLabels.csv", "train.7z", "test.7z")
KAGGLE = (
    "is the Kaggle competition's copy, whose test images have no labels, so it can't be scored: "
    "use --download"
)


class Member(NamedTuple):
    """A file in a folder or an archive. ``read`` is valid until the next one is asked for."""

    path: PurePosixPath
    size: int
    read: Callable[[], bytes]


def locate(path: Path) -> Path:
    """The archive or folder that holds the data: ``path`` itself, or up to three levels below."""
    if not path.exists():
        raise DataError(f"{path} does not exist: name a CIFAR-10 archive or folder")
    if not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is a device or a pipe: name a CIFAR-10 archive or folder")
    if path.name in KAGGLE_FILES:
        raise DataError(f"{path} {KAGGLE}")
    if path.is_file() and (BATCH_NAME.fullmatch(path.name) or table_split(path.absolute())):
        # One file of a set stands for the set.
        folder = path.absolute().parent
        return folder.parent if table_split(path.absolute()) and split_of(folder) else folder
    if path.suffix.lower() == ".parquet":
        raise DataError(f"cannot tell which split {path} holds: put train or test in its name")
    if not path.is_dir():
        return path
    level = [path]
    for _ in range(4):  # deep enough for snapshots/<revision>/plain_text in Hugging Face's cache
        if folders := [folder for folder in level if _holds_data(folder)]:
            return _only(folders, path)
        level = [child for folder in level for child in _children(folder)]
        archives = [p for p in level if _is_cifar10_archive(p.name.lower())]
        # torchvision leaves an archive beside its unpacked folder: the folder is then found first.
        if archives and not any(map(_holds_data, level)):
            return _only(archives, path)
    raise DataError(f"no CIFAR-10 in {path}: expected, packed or not, {FORMS}")


def table_split(path: PurePath) -> str | None:
    """The split that a Parquet file holds, going by its name or else by its folder's."""
    if path.suffix.lower() != ".parquet":
        return None
    if match := _SPLIT_NAME.search(path.stem.lower()):
        return match[1]
    return split_of(path.parent)


def split_of(folder: PurePath) -> str | None:
    return folder.name.lower() if folder.name.lower() in SPLITS else None


def table_family(path: PurePosixPath) -> tuple[PurePosixPath, str]:
    """What all the files of one data set have in common."""
    if _SPLIT_NAME.search(stem := path.stem.lower()):
        return path.parent, _SPLIT_NAME.sub("", SHARD.split(stem)[0]) + ".parquet"
    return path.parent.parent, ".parquet"


def folder_files(root: Path) -> list[Path]:
    """The files under ``root`` that could be part of the data."""
    paths = [path for path in root.iterdir() if _is_data_file(path)]
    for folder in filter(split_of, root.iterdir()):
        paths += [*filter(table_split, folder.glob("*")), *folder.glob("*/*")]
    return sorted(paths, key=os.fspath)


def members(source: Path) -> Iterator[Member]:
    """Every visible regular file in a folder, a tar archive or a zip archive."""
    if source.is_dir():
        walk = _folder(source)
    elif _is_zip(source):
        walk = _zip(source)
    else:
        walk = _tar(source)
    total = 0
    try:
        for member in walk:
            total += member.size
            if total > _MAX_UNPACKED_BYTES:
                raise DataError(f"{source} holds over 2 GB, which is far more than CIFAR-10")
            if not any(map(_is_hidden, member.path.parts)):
                yield member
    except _DAMAGE as error:
        raise _unreadable(source, error) from None


def read(source: Path, member: Member, limit: int) -> bytes:
    try:
        # The second test is for links, whose own size says nothing.
        if member.size <= limit and len(raw := member.read()) <= limit:
            return raw
    except (*_DAMAGE, RuntimeError) as error:  # RuntimeError: an encrypted zip
        raise _unreadable(source / member.path, error) from None
    raise DataError(f"{member.path} in {source} has over {limit >> 20} MB: too large for CIFAR-10")


def _unreadable(path: Path, error: Exception) -> DataError:
    if isinstance(error, OSError) and error.strerror:
        return DataError(f"cannot read {error.filename or path}: {error.strerror}")
    reason = str(error).partition("\n")[0].rstrip(":")
    return DataError(
        f"{path} is cut short, damaged, or not a tar or zip archive ({reason}): "
        "fetch it again, or name the folder that holds the data"
    )


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not _is_hidden(child.name))
    except OSError:  # a file, or somebody else's folder
        return []


def _holds_data(folder: Path) -> bool:
    children = _children(folder)
    if any(child.name == "trainLabels.csv" for child in children):
        raise DataError(f"{folder} {KAGGLE}")
    has_train = any(split_of(child) == "train" and os.path.isdir(child) for child in children)
    return has_train or any(map(_is_data_file, children))


def _is_data_file(path: Path) -> bool:
    return bool(BATCH_NAME.fullmatch(path.name) or table_split(PurePosixPath(path.name)))


def _is_cifar10_archive(name: str) -> bool:
    return "cifar" in name and "100" not in name and name.endswith(_ARCHIVES)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _only(found: list[Path], parent: Path) -> Path:
    if len(found) > 1:
        raise DataError(f"{parent} holds several data sets; name one: {', '.join(map(str, found))}")
    return found[0]


def _folder(root: Path) -> Iterator[Member]:
    for path in folder_files(root):
        if not path.is_dir():
            name = PurePosixPath(path.relative_to(root).as_posix())
            yield Member(name, path.stat().st_size, path.read_bytes)


def _zip(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                name = PurePosixPath(info.filename.replace("\\", "/"))
                yield Member(name, info.file_size, partial(archive.read, info))


def _tar(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isfile() or info.islnk() or info.issym():
                yield Member(PurePosixPath(info.name), info.size, partial(_extract, archive, info))
        # tarfile takes a missing or damaged header for the end. A real end is followed by zeros,
        # and reading them makes the decompressor verify its checksum.
        archive.fileobj.seek(archive.offset + tarfile.BLOCKSIZE)  # reading a link moves elsewhere
        padding = archive.fileobj.read(1 << 24)
        if not padding or any(padding):
            raise tarfile.ReadError("it has no end marker")


def _extract(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    try:
        file = archive.extractfile(info)
    except KeyError:
        file = None
    if file is None:
        raise tarfile.ReadError("a link to a file that is not in the archive")
    return file.read(MAX_TABLE_BYTES + 1)
