"""What a run is told, and what its ranks report. None of it outlives the command."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

VARIABLE = "EVERYRANK_COMPARE"
FLOAT32 = 2.0**-23
RATES = "rates"
# How far a run got: to its last compared step, to the cut in its first epoch, or into its second.
ENOUGH, CUT, NEXT_EPOCH = "enough", "cut", "next epoch"


@dataclass(frozen=True)
class Orders:
    folder: str
    """This run's own. Its parent is shared with the other runs."""
    steps: int
    size: int
    parent: int
    follows: bool = False
    """Shuffle as the first run did."""
    shake: float = 0.0
    """The relative size of the noise that imitates rounding. Negative is its mirror image."""
    probe: bool = False
    """Spoil what ``all_gather`` returns, to see whether the loss depends on it."""
    keeps_batch_norm: bool = False
    """The port shares its statistics in some other way, so the reference must keep its own."""


class Sketch(NamedTuple):
    """A few random sums of a tensor's elements. They keep sums of tensors, and nearly lengths."""

    shape: tuple[int, ...]
    eps: float
    sums: bytes
    ranks: tuple[int, ...] = ()
    """For a sharded tensor, the ranks whose sums add up to the whole's."""


class Rows(NamedTuple):
    """An input of the model, with a number for each row, and for its starts and its ends."""

    size: int
    length: int
    totals: tuple[float, float]
    digest: int
    """Of the call's other tensors too."""
    whole: bytes
    starts: dict[int, bytes]
    ends: dict[int, bytes]


class Epoch(NamedTuple):
    """A ``DistributedSampler`` began a pass, after this many optimizer calls."""

    step: int
    size: int
    extra: int
    shuffle: tuple[int, int] | None
    """Its seed and its epoch."""
    times_set: int
    """How often its ``set_epoch`` had been called."""

    def repeats(self, earlier: "Epoch") -> bool:
        return (self.size, self.extra, self.shuffle) == (
            earlier.size,
            earlier.extra,
            earlier.shuffle,
        )

    def may_continue(self, earlier: "Epoch") -> bool:
        """A loop that counts its own epochs just restarts a loader that runs out too soon."""
        return self.repeats(earlier) and self.times_set == earlier.times_set > 0


class Schedule(NamedTuple):
    name: str
    steps: float
    best: str
    """The metric so far, if it follows one."""


@dataclass
class Step:
    """One call of an optimizer, and what led to it. Tensors go by their parameters' names."""

    number: int = 0
    optimizer: str = ""
    settings: list[dict[str, Any]] = field(default_factory=list)
    group_of: dict[str, int] = field(default_factory=dict)
    before: dict[str, Sketch] = field(default_factory=dict)
    gradients: dict[str, Sketch] = field(default_factory=dict)
    after: dict[str, Sketch] = field(default_factory=dict)
    buffers: dict[str, Sketch] = field(default_factory=dict)
    inputs: list[Rows] = field(default_factory=list)
    clips: list[tuple[float, float]] = field(default_factory=list)
    """The limit, and the norm that ``clip_grad_norm_`` found."""
    means_over: list[int] = field(default_factory=list)
    """How many targets each averaged cross-entropy had, and below, each other one."""
    sums_over: list[int] = field(default_factory=list)
    dropout: set[float] = field(default_factory=set)
    masks: int | None = None
    """Stands for the generator's state at the first dropout."""
    draws: dict[str, int] = field(default_factory=dict)
    """For each place that drew random numbers, what stands for the generators' state after it."""
    overflows: int = 0
    schedules: list[Schedule] = field(default_factory=list)
    without_gradient: set[str] = field(default_factory=set)
    last_ddp_call: str = ""
    """Whether it was to ``sync``, or under ``no_sync``, if DDP was called at all."""
    begins: Epoch | None = None
    """The pass whose first batch this step trains on."""
    after_cut: bool = False
    """The epoch was cut short before it, so it is compared between the ranks only."""

    def when(self) -> str:
        return "After the first epoch" if self.after_cut else f"At step {self.number}"

    def rates(self) -> dict[str, float]:
        """Each parameter's learning rate."""
        rates = {name: self.settings[group].get("lr") for name, group in self.group_of.items()}
        return {name: rate for name, rate in rates.items() if isinstance(rate, float)}


class Seed(NamedTuple):
    value: int
    line: str
    own: bool
    """The script's own call, not a library's."""


class Split(NamedTuple):
    """A call of ``random_split``, and the samples that are not in its largest part."""

    line: str
    size: int
    held_out: list[int]


@dataclass
class Evaluation:
    """Forward passes without gradients, and where in the output their result would be."""

    step: int
    sampler: Epoch | None
    start: int = 0
    end: int | None = None


@dataclass
class Facts:
    """What holds for a rank's whole run."""

    ending: str = ""
    calls: int = 0
    """Of any optimizer."""
    device: str = ""
    eps: float = FLOAT32
    grouped: bool = False
    replicas: int = 0
    """How many ranks DDP spans."""
    sharded: bool = False
    together: int = 1
    """How many ranks share each layer's work, and so each sample."""
    tied: dict[str, str] = field(default_factory=dict)
    loose: list[str] = field(default_factory=list)
    """Tensors of an optimizer that are in no module."""
    first_buffers: dict[str, Sketch] = field(default_factory=dict)
    first_seed: Seed | None = None
    seed: Seed | None = None
    batch_norm: bool = False
    """It was made to normalise each sample by itself."""
    keeps_batch_norm: bool = False
    framework: str = ""
    has_loader: bool = False
    from_stream: bool = False
    passed_an_epoch: bool = False
    ran_dry: bool = False
    """It failed at the cut because it never expected an epoch to end, and so has no second."""
    splits: list[Split] = field(default_factory=list)
    gather: str = ""
    comm_hook: str = ""
    epochs: list[Epoch] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)


@dataclass
class Rank:
    facts: Facts
    steps: list[Step]
    loader_draws: bool = False
    later: list[Step] = field(default_factory=list)
    """The steps after the cut."""


@dataclass
class Run:
    name: str
    ranks: list[Rank]
    output: bytes = b""
    last_lines: str = ""
    failure: str = ""
    stopped: str = ""
    """Why it was ended early, if it was."""

    def __len__(self) -> int:
        return min(len(rank.steps) for rank in self.ranks)

    def at(self, index: int) -> list[Step]:
        return [rank.steps[index] for rank in self.ranks]


@dataclass
class Verdict:
    status: int
    headline: str
    evidence: str = ""
    cause: str = ""
    lesson: str = ""
    rounding: str = ""
    notes: list[str] = field(default_factory=list)
    twins: int = 0
    """How many shaken runs of the reference it takes to be sure."""


SAME, DIFFERENT, UNKNOWN = range(3)
