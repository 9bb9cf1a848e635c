from everyrank import examples


def test_the_templates_pass(comparisons):
    single, ddp, fsdp = (examples.path(f"train_{kind}.py") for kind in ("single", "ddp", "fsdp"))
    awkward = "--save-every", 4, "--micro-batch", 5, "--dropout", 0.1
    verdicts = comparisons(
        {
            "ddp": ["--nproc", 3, "--reference", single, ddp, *awkward],
            "fsdp": ["--nproc", 2, fsdp, *awkward],
            "bfloat16": ["--nproc", 2, "--reference", single, fsdp, "--bf16", "--steps", 4],
        }
    )
    for verdict in verdicts.values():
        assert verdict.status == 0 and not any(verdict.folder.iterdir()), verdict
