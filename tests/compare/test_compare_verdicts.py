"""`everyrank compare` on one script, with each usual mistake and without it."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "programs/classifier.py"

# The script's words. A leading number is the ranks, and after "vs" come the reference's own words.
SAME = {
    "": "For 10 steps",
    "sgd accumulate padded clip": "",
    "bf16 accumulate padded": "In bfloat16",
    "3 bf16 fsdp sgd": "In bfloat16",
    "fsdp tied frozen clip accumulate": "",
    "tp": "",
    "4 tp fsdp dropout": "Dropout was turned off",
    "zero vs plain": "",
    "by_hand vs plain": "",
    "master_weights vs plain": "",
    "compressed sgd": "In float16",
    "no_seed": "",
    "dropout": "Dropout was turned off",
    "augmented workers vs plain augmented": "follow from the sample",
    "whole_norm vs plain norm": "",
    "contrastive flows vs plain contrastive": "",
    "logged_gather": "",
    "evaluate": "",
    "evaluate sampled_test masked": "",
    "short": "For 4 steps",
    "norm": "statistics from a rank's own 12 samples",
    "long by_epoch evaluate": "the ranks begin the second in step",
    "long by_epoch seldom": "the ranks begin the second in step",
    "counted": "For 10 steps",
    "long no_epochs": "For 10 steps",
    "--accept-lr rounded_schedule": "given the port's learning rates",
}
DIFFERENT = {
    # The eight of silent_bugs.
    "around": ("At step 1, the gradient of", "never averaged", "silent_bugs"),
    "no_set_epoch": ("At step 5, the samples", "set_epoch", "silent_bugs"),
    "no_set_epoch vs plain": ("At step 5, the samples", "set_epoch"),
    "dropout one_seed": ("the same dropout masks", "classifier.py:", "torch.manual_seed("),
    "padded mean_of_means": ("At step 1, the gradient of", "mean of means", "batch_size"),
    "padded own_count": ("At step 1, the gradient of", "mean of means"),
    "padded mean_of_means bf16": ("At step 1, the gradient of", "mean of means", "In bfloat16"),
    "contrastive vs plain contrastive": (
        "At step 1, the gradient of",
        "dist.all_gather(pieces, x)",
    ),
    "contrastive": ("One rank makes the same mistake", "dist.all_gather(pieces, x)"),
    "norm too_large": ("2 times too large", "BatchNorm normalised each sample"),
    "fsdp clip_shards": ("At step 1, the gradient of", "different norms"),
    "evaluate sampled_test": ("After step 4, the evaluation", "16 samples", "has 15", "test loss"),
    # And the rest, in causal order.
    "by_hand seed_by_rank": ("the initial weights of first.weight", "rank 1", "Each rank made"),
    "fsdp seed_by_rank": ("the initial weights of first.weight", "a rank's is 1"),
    "tied untied": ("the tie between gate.weight and head.weight", "the reference only"),
    "no_sampler fixed_batch": ("At step 1, the samples", "Every rank trains on the same data"),
    "no_sampler fsdp": ("At step 1, the samples", "Every rank trains on the same data"),
    "no_group": ("never formed a group",),
    "fixed_batch": ("At step 1, the samples", "48 samples", "24", "grew with the ranks"),
    "odd": ("At step 5, the samples", "doesn't divide"),
    "sampler_seeds": ("At step 1, the samples", "different seeds"),
    "scaled_rate": ("At step 1, the optimizer's settings", "lr is 0.02", "0.01", "scaled by"),
    "scheduler_on_0": ("At step 2, the ranks' schedules", "on rank 1", "Only some ranks"),
    "rounded_schedule": ("At step 2", "0.01% apart", "agree, for 1 step", "--accept-lr"),
    "--accept-lr rounded_schedule drift": ("At step 3, the replicas of head.bias drift",),
    "no_sync_at_4": ("Averaging worked until step 4", "no_sync()"),
    "stream": ("Every rank trains on the same data", "Split the stream"),
    "no_seed split": ("tests on what another trains on", "of the 24 samples", "manual_seed"),
    "fsdp experts": ("different parameters have gradients on different ranks", "times zero"),
    # However long the epochs are.
    "long no_set_epoch": ("After the first epoch, the samples repeat", "set_epoch"),
    "long counted no_set_epoch": ("After the first epoch, the samples repeat", "set_epoch"),
    "long always_epoch_0": ("After the first epoch, the samples repeat", "set_epoch"),
    "long no_set_epoch random_batches workers": ("the samples repeat", "set_epoch"),
    "long by_epoch scheduler_on_0": ("After the first epoch", "StepLR is at 1", "Only some ranks"),
    "long by_epoch plateau": ("After the first epoch", "a metric of its own"),
    "port_frozen": ("The reference trains first.weight, and the port doesn't",),
    "fsdp early_optimizer vs plain": ("The optimizer was made first",),
    "dropout evaluate stays_in_eval": ("At step 5, the rate of dropout", "train() again"),
    "3 too_large": ("At step 1, the gradient of", "3 times too large"),
    "too_small bf16": ("At step 1, the gradient of", "2 times too small"),
    "too_large clip": ("the gradient before clipping", "2 times too large"),
    "no_zero_grad": ("At step 2, the gradient of", "zero_grad()"),
    "port_sgd": ("At step 1, the update of", "SGD", "Adam"),
    "master_weights sgd too_large vs plain sgd": ("At step 1, the update of", "copies"),
    "running_mean": ("At step 1, the buffer seen", "statistics per rank"),
    "drift": ("At step 3, the replicas of head.bias drift apart", "rank 1"),
    "epochs_by_ranks": ("agree for 4 steps, but then the reference ends",),
    # Randomness excuses no fault that it can't cause.
    "noise around": ("never averaged",),
    "drawn around": ("replicas of", "never averaged", "went around the wrapper"),
    "drawn one_seed": ("Every rank trains on the same data", "from one seed"),
    "fsdp rank_1_skips": ("At step 3, only some ranks step the optimizer", "on rank 1"),
    "random_batches fixed_batch": ("grew with the ranks",),
}
UNKNOWN = {
    "noise": ("Random numbers are drawn in the model",),
    "random_batches": ("At step 1, the samples", "at random"),
    "clock": ("doesn't repeat itself", "initial weights"),
    "no_seed fsdp": ("initial weights", "torch.manual_seed(0)"),
    "cut_by_hand": ("up.bias has the shape (32,)", "(1,)"),
    "drawn": ("At step 1, the samples", "at random"),
    "own_ranks": ("agree for 2 steps", "was stopped"),
    "long sliced by_epoch": ("no epoch has ended", "steps its StepLR", "--steps"),
    "long counted": ("no epoch has ended", "shuffles anew", "count its own epochs", "--steps"),
    "long counted in_order by_epoch scheduler_on_0": ("no epoch has ended", "steps its StepLR"),
    "long uploads": ("the end of an epoch could not be checked",),
    "crash": ("agree for 2 steps", "failed with status 3"),
    "hang": ("agree for 2 steps", "failed with status 1"),
}


def command_line(case):
    port, _, reference = case.partition(" vs ")
    words = port.split()
    ranks = words.pop(0) if port[:1].isdigit() else 2
    flags = [words.pop(0)] if port.startswith("--") else []
    other = ["--reference", f"'{SCRIPT}' {reference}"] if reference else []
    return ["--nproc", ranks, *flags, *other, SCRIPT, *words]


@pytest.fixture(scope="module")
def verdicts(comparisons):
    cases = {case: command_line(case) for case in SAME | DIFFERENT | UNKNOWN}
    return comparisons(cases, "torch.distributed.optim")


@pytest.mark.parametrize("case", SAME)
def test_a_sound_port_trains_the_same(verdicts, case):
    verdict = verdicts[case]
    assert verdict.status == 0 and verdict.text.startswith("Same."), verdict.text + verdict.log
    assert SAME[case] in verdict.text


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_mistake_is_found_and_explained(verdicts, case):
    verdict = verdicts[case]
    assert verdict.status == 1 and verdict.text.startswith("Different."), verdict.text + verdict.log
    assert [words for words in DIFFERENT[case] if words not in verdict.text] == [], verdict.text


@pytest.mark.parametrize("case", UNKNOWN)
def test_it_says_why_it_cannot_tell(verdicts, case):
    verdict = verdicts[case]
    assert verdict.status == 2 and verdict.text.startswith("Can't tell."), verdict.text
    assert [words for words in UNKNOWN[case] if words not in verdict.text] == [], verdict.text


def test_a_difference_that_rounding_cannot_cause_takes_no_further_run(verdicts):
    two_runs = "everyrank: running classifier.py on 2 ranks, classifier.py on one rank"
    assert verdicts["fixed_batch"].log == verdicts["scaled_rate"].log == f"{two_runs}\n"
    assert "on one rank\n" in verdicts["3 too_large"].log
    assert verdicts["around"].log == f"{two_runs}, again with noise, with the noise turned round\n"


def test_a_cure_that_does_not_fit_is_not_offered(verdicts):
    assert "Accelerate" not in verdicts["no_group"].text + verdicts["rounded_schedule"].text
    assert "DistributedSampler" not in verdicts["stream"].text + verdicts["drawn one_seed"].text
    assert "no_sync" not in verdicts["around"].text


def test_a_hurried_script_uploads_nothing(verdicts):
    assert "won't run `echo uploading`" in verdicts["long uploads"].log


def test_a_hang_is_explained(verdicts):
    assert verdicts["hang"].log.count("Rank 1 waits in barrier") == 1


def test_no_rank_is_kept_waiting_by_the_comparison(verdicts):
    assert verdicts["fsdp rank_1_skips"].log.count("\n") == 1
