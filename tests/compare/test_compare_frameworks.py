"""`everyrank compare` on scripts whose loop, or whose wrapping, is a library's."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "programs/with_frameworks.py"
CASES = {
    "trainer": (0, "For 10 steps"),
    "trainer bf16 lora checkpointing": (0, "In bfloat16"),
    "trainer dropout": (0, "Note: Ranks with different samples draw the same dropout masks"),
    "trainer fixed_batch": (1, "grew with the ranks"),
    "trainer not_across": (1, "average_tokens_across_devices=True"),
    "trainer long": (0, "begin the second in step"),
    "accelerate even long": (0, "begin the second in step"),
    "lightning even long": (0, "begin the second in step"),
    "accelerate even": (0, "For 10 steps"),
    "accelerate even vs plain even": (0, "For 10 steps"),
    "accelerate": (1, "mean of means"),
    "accelerate left": (1, "mean of means"),
    "accelerate even not_told": (1, "cpu=True"),
    "lightning even": (0, "For 10 steps"),
    "lightning even vs plain even": (0, "For 10 steps"),
}


@pytest.fixture(scope="module")
def verdicts(comparisons):
    def command_line(port, _, reference):
        other = ["--reference", f"'{SCRIPT}' {reference}"] if reference else []
        return ["--nproc", 2, *other, SCRIPT, *port.split()]

    cases = {case: command_line(*case.partition(" vs ")) for case in CASES}
    imports = "transformers:Trainer", "transformers:LlamaForCausalLM", "peft", "lightning"
    return comparisons(cases, *imports)


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(verdicts, case):
    (status, words), verdict = CASES[case], verdicts[case]
    assert verdict.status == status and words in verdict.text, verdict.text + verdict.log


@pytest.mark.parametrize("case", CASES)
def test_no_banner_or_bar_is_shown(verdicts, case):
    assert verdicts[case].log.count("\n") == 1, verdicts[case].log


@pytest.mark.parametrize("case", CASES)
def test_no_checkpoint_or_log_of_theirs_is_left(verdicts, case):
    assert list(verdicts[case].folder.rglob("*")) == []
