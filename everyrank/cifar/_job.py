"""What the trainer is asked to do, and what it has to show for it."""

from dataclasses import dataclass, field

import torch

from .engine.config import Config
from .recipes.lenet import MoEOptions, Recipe


@dataclass(frozen=True)
class Job:
    config: Config
    recipe: Recipe
    epochs: int
    seed: int
    max_steps: int | None
    eval_every: int | None
    engine: str
    experts: MoEOptions | None
    log_interval: int
    save_every: int | None
    export: bool
    timeout: int  # seconds that a rank waits for the others

    def steps_per_epoch(self, images: int) -> int:
        return images // self.config.batch_size

    def planned_steps(self, images: int) -> int:
        """The length of the schedule, which stopping early does not change."""
        return self.epochs * self.steps_per_epoch(images)

    def last_step(self, images: int) -> int:
        planned = self.planned_steps(images)
        return min(planned, self.max_steps or planned)


@dataclass
class History:
    """A run so far, over all the times that it was started."""

    step_losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)
    train_seconds: float = 0.0


@dataclass(frozen=True)
class Outcome:
    history: History
    skipped_steps: int
    confusion: list[list[int]]
    device: str
    weights: dict[str, torch.Tensor] | None  # from rank 0, if the job exports them
