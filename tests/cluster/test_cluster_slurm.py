"""``examples/train.sbatch`` and ``srun`` under a real Slurm.

A controller and two nodes run in a namespace whose only interface is loopback, with a key, a
configuration and a spool of their own.
"""

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from machines import Machine, need, need_namespaces, until

from everyrank._base.lessons import ROOT

pytestmark = pytest.mark.cluster

NODES = {"node0": "127.0.1.1", "node1": "127.0.1.2"}
CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=node0 Port=6820 CPUs=2 RealMemory=1000 Gres=gpu:2
NodeName=node1 Port=6821 CPUs=2 RealMemory=1000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
REPORT_PLACE = """
import os, socket, torch, torch.distributed as dist, everyrank
everyrank.init_distributed()
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
place = dist.get_rank(), os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
os.write(1, "{} has rank {}, local {} of {}, sum {}\\n".format(
    socket.gethostname(), *place, total.item()).encode())
dist.destroy_process_group()
"""
REPORT_GPU = """
import os, torch
from everyrank import accelerator
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
torch.accelerator.device_count = visible.__len__
torch.accelerator.current_accelerator = lambda: torch.device("cuda")
torch.accelerator.is_available = lambda: True
accelerator.collective_backend = lambda _: "nccl"
place = accelerator.find_place()
device, _ = accelerator.best_device(place, alone_asks=False)
gpu = visible[device.index]
os.write(1, f"local {place.local_rank} of {place.local_size} takes GPU {gpu}\\n".encode())
"""


@pytest.fixture(scope="module")
def login():
    need_namespaces()
    need("munge", "munged")
    need("slurmctld", "slurmctld")
    need("slurmd", "slurmd")
    need("slurm-client", "sbatch", "srun", "sinfo", "scontrol")
    with (
        tempfile.TemporaryDirectory() as folder,
        Machine(Path(folder), "login", NODES | {"login": "127.0.0.1"}) as machine,
    ):
        # Slurm looks up names with AI_ADDRCONFIG, which fails if 127.0.0.1 is the only address.
        for address in NODES.values():
            machine.run("ip", "address", "add", f"{address}/8", "dev", "lo")
        home, disk = machine.mounted, machine.disk
        (disk / "slurm.conf").write_text(CONFIG.format(home=home))
        # Slurm hands out any two device files as GPUs, and sets CUDA_VISIBLE_DEVICES for them.
        (disk / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        machine.env["SLURM_CONF"] = str(home / "slurm.conf")
        (disk / "munge.key").touch(mode=0o600)
        (disk / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # Without --force, munged wants its socket to be within every user's reach.
        munge = ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files]
        daemons = [machine.start(*munge)]

        def logs():
            return "\n".join(daemon.output() for daemon in daemons)

        def idle():
            assert all(daemon.process.poll() is None for daemon in daemons), logs()
            return machine.run("sinfo", "--noheader", "--Node", "--format=%t").split()

        until((disk / "munge.socket").exists, logs)
        daemons.append(machine.start("slurmctld", "-D"))
        for node in NODES:
            slurmd = f"hostname {node}; exec slurmd -D -N {node}"
            daemons.append(machine.start("unshare", "--uts", "sh", "-ec", slurmd))
        until(lambda: idle() == ["idle", "idle"], logs)
        yield machine


def sbatch(login, *program, **env):
    """Submit the shipped script, and return the job's final state and its log."""
    job = login.run("sbatch", "--parsable", ROOT / "examples/train.sbatch", *program, **env).strip()

    def describe():
        return login.run("scontrol", "show", "job", job)

    ended = until(
        lambda: re.search(r"JobState=(?!PENDING|RUNNING|COMPLETING)(\w+)", describe()), describe
    )
    return ended[1], (login.disk / f"train-{job}.log").read_text()


def test_the_sbatch_script_trains_as_one_machine_does(login, trainer):
    trainer.copy_data(login.disk)
    state, log = sbatch(login, *trainer.command, "--stage=3", RANKS_PER_NODE="2")
    assert state == "COMPLETED", log
    trainer.assert_as_on_one_machine(login.disk, "--stage=3", ranks=4)


def test_a_failure_on_one_node_ends_the_job_on_both(login):
    program = 'if [ "$GROUP_RANK" = 1 ]; then echo "$(hostname) gives up"; exit 3; fi; sleep 3000'
    state, log = sbatch(login, "--no-python", "sh", "-c", program)
    assert state == "FAILED" and "node1 gives up" in log, log


def test_srun_starts_ranks_without_torchrun(login):
    log = login.run("srun", "--nodes=2", "--ntasks=3", "python", "-c", REPORT_PLACE)
    assert sorted(line for line in log.splitlines() if " has rank " in line) == [
        "node0 has rank 0, local 0 of 2, sum 3",
        "node0 has rank 1, local 1 of 2, sum 3",
        "node1 has rank 2, local 0 of 1, sum 3",
    ]


def test_srun_in_an_interactive_shell_starts_one_job_and_the_shell_is_alone(login):
    need("bsdutils", "script")
    (login.disk / "place.py").write_text(REPORT_PLACE)
    alone = "from everyrank.accelerator import find_place; print('the shell has', find_place())"
    typed = f"python -c {shlex.quote(alone)}; srun --overlap --ntasks=2 python place.py; true"
    shell = ["srun", "--nodes=1", "--ntasks=2", "--pty", "bash", "--norc", "-ic"]
    command = shlex.join([*shell, f'if [ "$SLURM_PROCID" = 0 ]; then {typed}; fi'])
    log = login.run("script", "--quiet", "--return", "--command", command, "/dev/null")
    assert "the shell has None" in log, log
    assert all(f"rank {rank}, local {rank} of 2, sum 1" in log for rank in range(2)), log


def test_watch_explains_a_script_that_srun_started(login):
    script = shutil.copy(ROOT / "tests/cluster/programs/own_script.py", login.disk)
    srun = ("srun", "--nodes=2", "--ntasks=3", "python", "-m", "everyrank", "watch")
    log = login.start(*srun, Path(script).name, "--fault").finish(status=1)
    assert log.count("Likely cause") == 1 and "`if rank == 0 and step == 30`" in log, log
    assert "Ranks 1 and 2 wait" in log and "Traceback" not in log, log


def test_slurm_has_no_network_but_loopback(login):
    sockets = login.run("ss", "--no-header", "--listening", "--tcp", "--numeric").splitlines()
    assert {"6817", "6820", "6821"} <= {line.split()[3].rpartition(":")[2] for line in sockets}
    links = login.run("ip", "-brief", "link", "show", "up").splitlines()
    assert [line.split()[0] for line in links] == ["lo"]


def test_a_copy_of_the_helper_works_alone(login, own_project):
    log = login.run("srun", "--nodes=2", "--ntasks=2", "python", own_project(login.disk))
    assert all(f"rank {rank} of 2 on cpu: gradient 1.5" in log for rank in range(2)), log


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus-per-task=1",
        "--gpus-per-task=1 --gpu-bind=none",
        "--ntasks-per-gpu=1",
        "--gres=gpu:2 --gpu-bind=map_gpu:1,0",
    ],
)
def test_each_task_takes_its_own_gpu_however_slurm_binds_them(login, flags):
    log = login.run("srun", "--nodes=1", "--ntasks=2", *flags.split(), "python", "-c", REPORT_GPU)
    assert sorted(re.findall(r"takes GPU (\d)", log)) == ["0", "1"], log
    assert sorted(re.findall(r"local (\d) of 2", log)) == ["0", "1"], log
