"""The recorded runs of docs/step_through.rst show what that page says they do."""

from tools.stepper.recording import make_recording


def states(name):
    """For each rank, the texts of its cells after each of its steps."""
    data, _ = make_recording(name)
    times = [step["time"] for step in data["steps"]]
    assert times == sorted(times) and times[0] >= 0
    return [
        [[text for text, _ in step["cells"]] for step in data["steps"] if step["rank"] == rank]
        for rank in range(len(data["ranks"]))
    ]


def test_the_ring_finishes_one_chunk_and_then_the_rest():
    for rank in states("ring"):
        assert [cells.count("1111") for cells in rank] == [0, 0, 1, 2, 3, 4]


def test_ddp_sends_buckets_of_two_layers_before_the_backward_pass_ends():
    for rank in states("ddp"):
        assert rank[2] == ["none"] * 4 + ["sent"] * 2
        assert rank[-1] == ["mean"] * 6 and len(rank) == 6 + 3 + 3


def test_fsdp_uses_one_whole_layer_at_a_time():
    for rank in states("fsdp"):
        whole = [[i for i, text in enumerate(cells) if text == "512 rows"] for cells in rank]
        assert whole == [[0], [1], [2], [], [2], [1], [0], []]


def test_1f1b_keeps_fewer_activations_than_gpipe():
    def peaks(name):
        return [max(cells.count("kept") for cells in rank) for rank in states(name)]

    assert (peaks("gpipe"), peaks("1f1b")) == ([4, 4, 4], [3, 2, 1])
