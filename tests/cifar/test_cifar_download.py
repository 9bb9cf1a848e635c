"""Downloads, from a server of the test's own on loopback."""

import hashlib
import os
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cifar_forms as forms
import pytest

from everyrank import launch
from everyrank._base.atomic import atomic_write
from everyrank.cifar import DataError, lesson_data, load_cifar10
from everyrank.cifar._cli import main
from everyrank.cifar.data import download as _download
from everyrank.cifar.data.download import SOURCES, File, download

FIRST, SECOND = "/first.tar.gz", "/second.tar.gz"
TABLES = {"/train.parquet": forms.table(range(50)), "/test.parquet": forms.table(range(50, 60))}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault, body = next(self.server.faults, None), TABLES.get(self.path, self.server.archive)
        if fault == "503":
            self.send_error(503)
            return
        self.send_response(200)
        if fault != "unsized":
            self.send_header("Content-Length", str(len(body)))
        if fault == "encoded":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        damaged = {"altered": body[::-1], "cut": body[:1000], "stalls": body[:1000]}
        self.wfile.write(damaged.get(fault, body))
        if fault == "stalls":
            self.rfile.read()  # until the client gives up

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a server that commits ``faults``, one for each request, and then behaves."""
    archive = forms.pack(forms.binary_batches(tmp_path)).read_bytes()
    monkeypatch.setattr(_download, "_PAUSES", (0, 0, 0))
    servers = []

    def start(*faults, tls=None, tables=False):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.archive, server.faults, server.requests = archive, iter(faults), []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        if "stalls" in faults:
            monkeypatch.setattr(_download, "_STALL_SECONDS", 0.3)
        home = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        md5 = hashlib.md5(archive).hexdigest()
        sources = [(File(home + path, "md5", md5),) for path in (FIRST, SECOND)]
        if tables:
            sums = {path: hashlib.sha256(raw).hexdigest() for path, raw in TABLES.items()}
            sources[1] = tuple(File(home + path, "sha256", sums[path]) for path in sums)
        monkeypatch.setattr(_download, "SOURCES", sources)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_downloads_at_once_make_one_request_and_lessons_find_the_result(serve):
    server = serve()
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: download(), range(4)))
    assert len(paths) == 1 and server.requests == [FIRST]
    forms.assert_is_the_tiny_set(lesson_data())


def test_a_lesson_downloads_once_with_a_bar_and_shares_the_images(serve, capsys):
    server = serve("503", tables=True)
    _download.SOURCES.reverse()
    forms.assert_is_the_tiny_set(lesson_data())
    said = capsys.readouterr()
    assert not said.out and "Downloading CIFAR-10" in said.err and "test.parquet: 100%" in said.err
    assert "EVERYRANK_CIFAR10" not in os.environ
    lesson_data(share=True)
    assert os.environ["EVERYRANK_CIFAR10"] == "cached"
    forms.assert_is_the_tiny_set(lesson_data())
    assert server.requests == ["/train.parquet", *TABLES] and not capsys.readouterr().err


def test_a_lesson_that_is_told_to_generate_asks_no_host(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    assert lesson_data().generated and server.requests == []


def test_offline_a_lesson_asks_each_host_once_and_says_what_it_uses(monkeypatch, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        home = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        sources = [(File(home + path, "md5", "0" * 32),) for path in (FIRST, SECOND)]
        monkeypatch.setattr(_download, "SOURCES", sources)
        assert lesson_data(share=True).generated
    said = capsys.readouterr().err
    assert said.count("can't be reached") == 2 and "try 1" not in said
    assert said.splitlines()[-1].startswith("Using generated shapes, not CIFAR-10: could not")
    assert os.environ["EVERYRANK_CIFAR10"] == "generated"


def test_ranks_in_separate_processes_make_one_request(serve):
    def in_rank(sources, cache):
        from everyrank.cifar.data import download as _download

        os.environ.update(EVERYRANK_CACHE=cache, no_proxy="*")
        _download.SOURCES = sources
        return _download.download()

    server = serve()
    sources, cache = _download.SOURCES, os.environ["EVERYRANK_CACHE"]
    paths = launch(in_rank, sources, cache, world_size=3, device="cpu")
    assert paths == [sources[0][0].path] * 3 and server.requests == [FIRST]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("503", "503"), ("stalls", "timed out"), ("cut", "1000 bytes read"), ("altered", "MD5")],
)
def test_a_fault_is_explained_and_retried(serve, capsys, fault, reason):
    serve(fault)
    assert download().name == "first.tar.gz"
    said = capsys.readouterr().err
    assert "try 1 of 3" in said and reason in said
    forms.assert_is_the_tiny_set(lesson_data())


def test_the_second_source_follows_the_first(serve):
    server = serve(*["503"] * 3)
    forms.assert_is_the_tiny_set(load_cifar10(download()))
    assert server.requests == [FIRST] * 3 + [SECOND]


def test_the_real_sources_begin_with_the_quick_ones_on_different_hosts():
    slow = ["toronto" in source[0].url for source in SOURCES]
    assert slow == sorted(slow) and "huggingface.co" in SOURCES[0][0].url
    assert len({source[0].url.split("/")[2] for source in SOURCES[:2]}) == 2
    without_pyarrow = [source[0].url for source in SOURCES if source[0].path.suffix != ".parquet"]
    assert len({url.split("/")[2] for url in without_pyarrow[:2]}) == 2
    assert "toronto" not in without_pyarrow[0]
    for file in (file for source in SOURCES for file in source):
        assert file.url.startswith("https://")
        assert len(bytes.fromhex(file.checksum)) == hashlib.new(file.algorithm).digest_size


def test_tables_are_verified_and_lessons_find_them(serve, capsys):
    server = serve(*["503"] * 3, "altered", tables=True)
    assert download() == download()
    assert server.requests[3:] == ["/train.parquet", *TABLES]
    said = capsys.readouterr().err
    assert "SHA256 checksum" in said and "test.parquet: 100%" in said
    forms.assert_is_the_tiny_set(lesson_data())


def test_half_a_source_is_not_used_but_is_not_fetched_twice(serve):
    server = serve(*["503"] * 3, None, *["503"] * 6, tables=True)
    with pytest.raises(DataError, match=r"test\.parquet: 503 Server Error"):
        download()
    assert _download.downloaded() is None
    forms.assert_is_the_tiny_set(load_cifar10(download()))
    assert server.requests.count("/train.parquet") == 1


def test_tables_are_not_fetched_if_they_could_not_be_read(serve, monkeypatch):
    server = serve(*["503"] * 3, tables=True)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"not tried: .*pip install pyarrow"):
        download()
    assert server.requests == [FIRST] * 3


def test_without_pyarrow_the_next_source_is_used_and_that_is_said(serve, monkeypatch, capsys):
    server = serve(tables=True)
    _download.SOURCES.reverse()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert download().read_bytes() == server.archive and server.requests == [FIRST]
    assert "pip install pyarrow" in capsys.readouterr().err.splitlines()[0]


def test_a_slow_source_is_put_off_and_then_waited_for(serve, monkeypatch, capsys):
    server = serve(None, *["503"] * 3)
    monkeypatch.setattr(_download, "_TRIAL_SECONDS", -1)
    monkeypatch.setattr(_download, "_SLOW_SECONDS", -1)
    assert download().read_bytes() == server.archive
    assert server.requests == [FIRST, *[SECOND] * 3, FIRST]
    assert "more minutes" in capsys.readouterr().err


@pytest.mark.parametrize("fault", [None, "unsized"])
def test_an_oversized_download_is_refused(serve, monkeypatch, fault):
    serve(*[fault] * 6)
    monkeypatch.setattr(_download, "_MAX_BYTES", 1000)
    with pytest.raises(DataError, match="far larger than CIFAR-10"):
        download()


@pytest.mark.parametrize("quirk", [None, "unsized", "encoded"])
def test_a_download_is_stored_as_sent_and_shows_only_its_bar(serve, capfd, quirk):
    server = serve(quirk)
    assert download().read_bytes() == server.archive and server.requests == [FIRST]
    said = capfd.readouterr()
    lines = filter(None, said.err.splitlines())
    assert not said.out and {line.partition(":")[0] for line in lines} == {"first.tar.gz"}


def test_whoever_shares_the_cache_can_read_a_download(serve, cache):
    serve()
    path = download()
    (cache / "ordinary").touch()
    assert path.stat().st_mode == (cache / "ordinary").stat().st_mode


def test_a_proxy_is_used(serve, monkeypatch):
    proxy, origin = serve(), serve()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    download()
    assert proxy.requests == [f"http://127.0.0.1:{origin.server_port}{FIRST}"]
    assert origin.requests == []


def test_lessons_do_not_wait_for_pooch_to_be_imported():
    program = (
        "import sys; from everyrank.cifar import lesson_data; lesson_data(); "
        "assert 'pooch' not in sys.modules"
    )
    generated = os.environ | {"EVERYRANK_CIFAR10": "generated"}
    subprocess.run([sys.executable, "-c", program], check=True, env=generated)


def test_what_a_killed_download_left_is_removed(serve, cache):
    serve()
    cache.mkdir()
    killed = atomic_write(cache / "first.tar.gz")
    killed.__enter__()
    assert list(cache.glob(".*.partial"))
    download()
    assert not list(cache.glob(".*.partial"))


def test_when_all_fails_the_command_says_how_to_pass_data(serve, cache, capsys):
    serve("503", "cut", "altered", "503", "altered", "cut")
    assert main(["--download"]) == 1
    error = capsys.readouterr().err.partition("error: ")[2]
    assert FIRST in error and SECOND in error and "--data PATH" in error
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize("failures", [0, 3])
def test_a_damaged_download_is_fetched_again(serve, failures):
    server = serve()
    download().write_bytes(b"damaged since")
    server.faults = iter(["503"] * failures)
    assert download().read_bytes() == server.archive
    forms.assert_is_the_tiny_set(lesson_data())


def test_an_unwritable_cache_is_an_error_before_any_request(serve, cache):
    server = serve()
    cache.write_text("a file where the folder should be")
    with pytest.raises(DataError, match="set EVERYRANK_CACHE"):
        download()
    assert server.requests == []


TRUST = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
OPENSSL_CONFIG = """
[req]
distinguished_name = names
[names]
commonName = supplied
[ca]
default_ca = own
[own]
database = index
serial = serial
new_certs_dir = .
default_md = sha256
policy = names
x509_extensions = extensions
[extensions]
subjectAltName = IP:127.0.0.1
"""


def certify(tmp_path, monkeypatch, variable, until):
    """A server's context, with a certificate that only ``variable`` makes trusted."""
    for name, text in {"config": OPENSSL_CONFIG, "index": "", "serial": "01\n"}.items():
        (tmp_path / name).write_text(text)
    for command in (
        "req -config config -newkey rsa:2048 -nodes -keyout key -subj /CN=test -out request",
        "ca -config config -batch -selfsign -keyfile key -in request -out certificate "
        f"-startdate 200101000000Z -enddate {until}",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True)
    for name in TRUST:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "certificate"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    return tls


@pytest.mark.parametrize("variable", TRUST)
def test_a_companys_own_certificate_is_trusted(serve, tmp_path, monkeypatch, variable):
    server = serve(tls=certify(tmp_path, monkeypatch, variable, until="20991231000000Z"))
    assert download().read_bytes() == server.archive


def test_an_expired_certificate_is_refused(serve, tmp_path, monkeypatch):
    server = serve(tls=certify(tmp_path, monkeypatch, "SSL_CERT_FILE", until="200102000000Z"))
    with pytest.raises(DataError, match=r"(?s)certificate has expired.*--data PATH"):
        download()
    assert server.requests == []
