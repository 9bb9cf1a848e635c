"""The CIFAR-10 scripts in examples/, on a tiny data set. Downloads come from loopback."""

import functools
import hashlib
import json
import pickle
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cifar_forms as forms
import pytest
import torch
from torchvision.datasets import CIFAR10, ImageFolder

from everyrank import accelerator, examples, launch
from everyrank.cifar import LeNet, initialize
from everyrank.cifar.data import download
from everyrank.cifar.data.dataset import CLASSES

import cifar_data

pytestmark = pytest.mark.usefixtures("plain_environment")

TABLES = download.SOURCES[0]
ADDRESS, SHA256 = cifar_data.HUGGING_FACE, cifar_data.SHA256
PIXELS = torch.from_numpy(forms.PIXELS) / 127.5 - 1


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        super().do_GET()


@pytest.fixture(autouse=True)
def hosts(tmp_path, monkeypatch):
    """One server, in place of both Hugging Face and the authors' host."""

    def md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    batches = forms.python_batches(folder := tmp_path / "served")
    (batches / "batches.meta").write_bytes(pickle.dumps({"label_names": list(CLASSES)}))
    listed = [[name, md5(batches / name)] for name in forms.BATCHES]
    monkeypatch.setattr(CIFAR10, "train_list", listed[:5])
    monkeypatch.setattr(CIFAR10, "test_list", listed[5:])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(batches / "batches.meta"))
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(forms.pack(batches).rename(folder / "all.tar.gz")))
    tables = {"train": forms.table(range(50)), "test": forms.table(range(50, 60))}
    for split, table in tables.items():
        (folder / split).write_bytes(table)
    sums = {split: hashlib.sha256(table).hexdigest() for split, table in tables.items()}
    monkeypatch.setattr(cifar_data, "SHA256", sums)

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    server.folder, server.requests = folder, []
    monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/all.tar.gz")
    monkeypatch.setattr(cifar_data, "HUGGING_FACE", f"http://127.0.0.1:{server.server_port}/{{}}")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_is_the_tiny_set(splits, kind=object, rows=range(60)):
    assert [len(split) for split in splits] == [50, 10]
    assert all(isinstance(split, kind) and tuple(split.classes) == CLASSES for split in splits)
    images, labels = zip(*splits[0], *splits[1], strict=True)
    torch.testing.assert_close(torch.stack(images), PIXELS[list(rows)])
    assert list(labels) == forms.LABELS[list(rows)].tolist()


def test_the_script_and_the_course_fetch_the_same_tables():
    assert [(ADDRESS.format(split), SHA256[split]) for split in SHA256] == [
        (file.url, file.checksum) for file in TABLES
    ]


def test_hugging_face_comes_first_with_a_bar_and_once_for_all_ranks(hosts, capsys):
    with ThreadPoolExecutor(3) as pool:
        for splits in pool.map(cifar_data.load, [None] * 3):
            assert_is_the_tiny_set(splits, ImageFolder)
    assert hosts.requests == ["/train", "/test"] and "100%" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["absent", "altered", "no pyarrow"])
def test_then_the_authors_host(hosts, tmp_path, monkeypatch, capsys, fault):
    if fault == "absent":
        (hosts.folder / "test").unlink()
    elif fault == "altered":
        (hosts.folder / "test").write_bytes(forms.table(range(10)))
    else:
        monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert_is_the_tiny_set(cifar_data.load(None), CIFAR10)
    assert "slower host" in capsys.readouterr().err
    assert not list((tmp_path / "data").rglob("*.png"))
    hosts.requests.clear()
    assert_is_the_tiny_set(cifar_data.load(None), CIFAR10)
    assert hosts.requests == []


def test_with_no_host_the_script_stops_and_names_its_flag(hosts):
    shutil.rmtree(hosts.folder)
    with pytest.raises(SystemExit, match=r"could not be downloaded.*--data"):
        cifar_data.load(None)


def test_an_archive_is_refused_with_advice(hosts):
    with pytest.raises(SystemExit, match="Unpack it"):
        cifar_data.load(hosts.folder / "all.tar.gz")


def test_a_named_folder_beats_the_variable_which_beats_a_download(hosts, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    assert_is_the_tiny_set(cifar_data.load(forms.class_folders(tmp_path)), ImageFolder)
    monkeypatch.setenv("EVERYRANK_CIFAR10", str(hosts.folder / "all.tar.gz"))
    assert_is_the_tiny_set(cifar_data.load(None), rows=forms.TRAIN + forms.TEST)
    assert hosts.requests == []


def test_without_torchvision_the_pixels_are_the_same(tmp_path, monkeypatch, capsys):
    folder = forms.class_folders(tmp_path)
    theirs = list(cifar_data.load(folder)[0])
    monkeypatch.setitem(sys.modules, "torchvision", None)
    ours = cifar_data.load(folder)[0]
    for place, row in enumerate(forms.TRAIN):
        assert torch.equal(ours[place][0], theirs[row][0]) and ours[place][1] == theirs[row][1]
    assert "in place of torchvision's" in capsys.readouterr().err


@pytest.fixture
def copied_out(tmp_path):
    """Run a script in a reader's folder, where the named packages can't be imported."""

    def run(ranks, script, flags="", without=(), **config):
        folder = tmp_path / "-".join(["reader", *without])
        forms.class_folders(folder)
        for name in (script, *examples.needs(script)):
            shutil.copy(examples.path(name), folder)
        shutil.copy(accelerator.__file__, folder)
        if (path := folder / "cifar_deepspeed.json").exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | config))
        # The scripts get a folder of their own, so that the launcher can import what they can't.
        (code := folder / "code").mkdir()
        for file in [*folder.glob("*.py"), *folder.glob("*.json")]:
            file.rename(code / file.name)
        for package in without:
            (code / f"{package}.py").write_text("raise ImportError('it is not installed')")
        program = f"torchrun --standalone --nproc-per-node {ranks}" if ranks > 1 else "python"
        return examples.run(f"{program} code/{script} --data cifar10 {flags} 2>&1", folder)

    return run


def test_both_engines_train_alike_and_score_unequal_shares_at_stage_3(copied_out):
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
    real, ours = (
        copied_out(3, "cifar_deepspeed.py", "--epochs 2 --log-interval 1", without, **config)
        for without in ((), ("deepspeed",))
    )
    assert len(examples.losses(real)) == 8
    assert examples.losses(real) == pytest.approx(examples.losses(ours), abs=0.0011)
    assert "of 10 images, trained by DeepSpeed 0." in real and "everyrank" not in real
    assert "Warning" not in real and "WARNING" not in real
    assert "of 10 images, trained by everyrank's engine" in ours
    assert ours.count("in place of DeepSpeed: it is not installed") == 1
    for output in (real, ours):
        assert tuple(re.findall(r"(?m)^ +(\w+) [\d.]+%$", output)) == CLASSES


def test_with_deepspeed_it_needs_no_launcher_and_nothing_of_ours_even_in_bfloat16(copied_out):
    config = {"train_batch_size": 16, "bf16": {"enabled": True}}
    flags = "--epochs 1 --log-interval 1"
    output = copied_out(1, "cifar_deepspeed.py", flags, ["everyrank"], **config)
    assert examples.losses(output) == pytest.approx([2.3] * 3, abs=0.1)
    assert "trained by DeepSpeed" in output


def test_the_fast_script_needs_nothing_of_ours_and_learns(copied_out):
    output = copied_out(1, "cifar_fast.py", "--epochs 26 --log-interval 1", ["everyrank"])
    losses = examples.losses(output)
    assert len(losses) == 26 * 50 // 128 and losses[-1] < losses[0] / 2
    assert "of 10 images" in output


@pytest.mark.parametrize("precision", ["fp16", "bf16", None])
def test_the_engine_answers_what_deepspeed_scripts_ask(precision):
    def ask():
        config = {"train_batch_size": 4, "optimizer": {"type": "Adam"}}
        config |= {precision: {"enabled": True}} if precision else {}
        engine, _, loader, _ = initialize(model=LeNet(), training_data=range(8), config=config)
        assert loader.data_sampler is loader.sampler
        place = engine.local_rank, engine.global_rank, engine.world_size
        return *place, engine.fp16_enabled(), engine.bfloat16_enabled()

    assert launch(ask) == [(n, n, 2, precision == "fp16", precision == "bf16") for n in range(2)]


def test_the_recorded_run_is_whole_and_names_its_copy():
    text = examples.path("cifar_deepspeed.txt").read_text(encoding="utf-8")
    by_class = dict(re.findall(r"(?m)^ +(\w+) ([\d.]+)%$", text))
    [accuracy] = re.findall(r"accuracy: ([\d.]+)% of 10,000 images, trained by DeepSpeed", text)
    assert tuple(by_class) == CLASSES and "JPEG copy" in text
    assert sum(map(float, by_class.values())) / 10 == pytest.approx(float(accuracy), abs=0.051)
