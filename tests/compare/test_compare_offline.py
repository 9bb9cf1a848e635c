"""What a script may do once its epoch has been cut short."""

import socket
from types import SimpleNamespace

import pytest

from everyrank._tools.compare.inside.offline import refusal

INTERNET, LOCAL = (SimpleNamespace(family=each) for each in (socket.AF_INET, socket.AF_UNIX))


@pytest.mark.parametrize(
    ("event", "args", "refused"),
    [
        ("socket.connect", (INTERNET, ("example.org", 443)), "connect to example.org"),
        ("socket.connect", (LOCAL, "/tmp/worker"), None),
        ("http.client.send", (SimpleNamespace(host="example.org"), b""), "send to example.org"),
        ("os.system", (b"rm -rf old_run",), None),
        ("os.system", (b"rm a; upload b",), "run `rm a; upload b`"),
        ("subprocess.Popen", ("/bin/sh", ["/bin/sh", "-c", "cp a b"], None, None), None),
        ("subprocess.Popen", ("upload", ["upload", "run"], None, None), "run `upload run`"),
        ("open", ("model.pt", "w", 0), None),
    ],
)
def test_only_what_could_leave_the_machine_is_refused(event, args, refused):
    assert refusal(event, args) == refused
