"""What a rank wrote is on the disk afterwards, as after any program's exit."""

import contextlib
import ctypes
import gzip
import io
import multiprocessing
import sys
import zipfile

import pytest

from everyrank import RankError, Session, launch

WRITER = """
import gzip, logging, logging.handlers, tempfile, zipfile

class Rows:
    def __init__(self, file):
        self.file = file

    def __del__(self):
        self.file.write("finalized")

text, binary = open("text", "w"), open("binary", "wb")
packed, under = gzip.open("packed", "wt"), open("wrapped", "wb")
wrapped = gzip.GzipFile(fileobj=under, mode="wb")
archive, rows = zipfile.ZipFile("archive", "w"), Rows(open("rows", "w"))
scratch = tempfile.TemporaryDirectory(dir=".")
log = logging.getLogger("writer")
log.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))

text.write("text"), binary.write(b"binary"), packed.write("packed"), wrapped.write(b"wrapped")
archive.writestr("member", "archive"), log.warning("log")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "writer.py").write_text(WRITER)
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "out").mkdir()
    monkeypatch.chdir(folder)
    return folder


def check_complete(folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    assert [files[name] for name in ("text", "binary", "rows")] == [
        b"text",
        b"binary",
        b"finalized",
    ]
    assert [gzip.decompress(files[name]) for name in ("packed", "wrapped")] == [
        b"packed",
        b"wrapped",
    ]
    with zipfile.ZipFile(folder / "archive") as archive:
        assert archive.read("member") == b"archive"
    assert files["log"].strip() == b"log"
    assert len(files) == len(list(folder.iterdir()))  # The temporary folder has gone.


def test_open_files_and_native_output_are_complete(start_method, folder, capsys):
    def write():
        import writer  # noqa: F401

        c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
        c_library.puts(b"from C")

    launch(write, world_size=1)
    check_complete(folder)
    assert capsys.readouterr().out == "from C\n"


def test_a_pipe_is_left_to_the_thread_that_closes_it():
    def hold():
        sys.pipe = multiprocessing.Pipe()
        for end in sys.pipe:
            end._close = lambda: print("closed twice", file=sys.stderr)

    with contextlib.redirect_stderr(io.StringIO()) as errors:
        launch(hold, world_size=1)
    assert errors.getvalue() == ""


def test_closing_a_session_completes_them_too(folder):
    with Session(1) as ranks:
        ranks.run("import writer")
    check_complete(folder)


def test_a_rank_that_raises_keeps_what_it_wrote(folder):
    with pytest.raises(RankError, match="no attribute 'missing'"):
        launch(lambda: __import__("writer").missing, world_size=1)
    assert (folder / "text").read_text() == "text"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_file_that_cannot_be_completed_is_an_error():
    def write():
        sys.log = open("/dev/full", "w")  # noqa: SIM115
        sys.log.write("lost")

    with pytest.raises(RankError, match=r"No space left on device: '/dev/full'"):
        launch(write, world_size=1)
