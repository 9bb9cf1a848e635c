"""The trainer's command at each ZeRO stage on two devices, against the CPU."""

import json
from pathlib import Path

import pytest

STAGES = [0, 1, 2, 3]
SCRIPT = f"""
import os, sys
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parents[1] / "cifar")!r})
import cifar_forms as forms
from everyrank.cifar._cli import main

os.chdir(sys.argv[1])
flags = f"--data {{forms.binary_batches(Path()).name}} --nproc 2 --deepspeed_config config.json"
for stage in {STAGES}:
    assert main(f"{{flags}} --stage {{stage}} --report {{stage}}.json".split()) == 0
os.environ["EVERYRANK_DEVICE"] = "cpu"
assert main(f"{{flags}} --report cpu.json".split()) == 0
"""
# A rate at which a gradient that wasn't reduced moves the next loss well past the tolerance.
CONFIG = {
    "train_batch_size": 12,
    "gradient_clipping": 0.1,
    "optimizer": {"type": "Adam", "params": {"lr": 0.003}},
}


@pytest.fixture(scope="module")
def reports(on_sim, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    done = on_sim("-c", SCRIPT, folder, SIM_DEVICES="2", timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in [*STAGES, "cpu"]}


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_has_the_losses_of_the_cpu(reports, stage):
    report, cpu = reports[stage], reports["cpu"]
    assert report["device"].startswith("sim") and cpu["device"] == "cpu"
    assert (report["stage"], report["world_size"], report["steps"]) == (stage, 2, 8)
    assert report["step_losses"] == pytest.approx(cpu["step_losses"], rel=0, abs=1e-5)
    assert report["confusion"] == cpu["confusion"]
