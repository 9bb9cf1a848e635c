"""What the course says about host names and network interfaces, and can't show on one machine."""

import pytest
from machines import Machine, finish, until

from everyrank import examples

pytestmark = pytest.mark.cluster

DOCTOR = ["-m", "everyrank", "doctor", "--join"]


@pytest.fixture
def start(pair):
    """Start a rank on each machine, where, as on Debian, its own name resolves to loopback."""
    for machine in pair:
        machine.resolve({"node0": "192.0.2.1", "node1": "192.0.2.2", machine.name: "127.0.1.1"})

    def start(*arguments, **env):
        env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
        return [m.start("python", *arguments, RANK=str(r), **env) for r, m in enumerate(pair)]

    return start


def test_a_host_name_on_loopback_breaks_gloo(start):
    ranks = start("-c", "import torch; torch.distributed.init_process_group('gloo')")
    # The rank that calls fails. The one that listens goes on waiting.
    ended = until(lambda: [r for r in ranks if r.process.poll() is not None], ranks[0].output)
    log = ended[0].finish(status=1)
    assert "Gloo connectFullMesh failed" in log and "127.0.1.1" in log


def test_the_doctor_finds_that_and_its_advice_works(start):
    # The rank that listens waits out the whole timeout.
    report, _ = finish(start(*DOCTOR, "--timeout=15"), status=1)
    assert "127.0.1.1" in report and "GLOO_SOCKET_IFNAME" in report

    report, _ = finish(start(*DOCTOR, GLOO_SOCKET_IFNAME="eth0"))
    assert "192.0.2.1" in report and "192.0.2.2" in report


def test_the_cure_for_a_host_name_that_does_not_resolve(root):
    script, cure = examples.path("hello_ddp.py"), "--local-addr 127.0.0.1"
    assert cure in script.read_text()
    with Machine(root, "nameless", {}) as machine:
        log = machine.run("torchrun", *cure.split(), "--standalone", "--nproc-per-node=2", script)
    assert log.count("the weights add up to") == 2, log
