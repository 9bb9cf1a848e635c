"""DeepSpeed's CIFAR example: its network, with or without experts, and the default recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from everyrank import current_device
from everyrank.cifar.data.dataset import Split, normalize
from everyrank.cifar.engine.config import DEFAULT_BATCH_SIZE, ConfigError
from everyrank.cifar.engine.experts import MixtureOfExperts, expert_mesh
from everyrank.cifar.engine.on_deepspeed import load_deepspeed

_WIDTH = 84
_BALANCE_WEIGHT = 0.01  # the Switch Transformer's


class LeNet(nn.Sequential):
    """The network of DeepSpeed's CIFAR example: two convolutions and three linear layers.

    It maps normalized ``(N, 3, 32, 32)`` images to ``(N, 10)`` logits with 62,006 parameters.
    """

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(3, 6, 5),
            nn.MaxPool2d(2),  # commutes with ReLU, which then has a quarter of the work
            nn.ReLU(),
            nn.Conv2d(6, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 5 * 5, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, 10),
        )


class Recipe:
    """What a recipe decides, with the example's choices as the default."""

    name = "lenet"
    epochs = 2
    label_smoothing = 0.0
    own_optimizer = False
    """If so, the recipe runs on the torch engine at stage 0 only, and without experts."""

    def config(self) -> dict[str, Any]:
        return {
            "train_batch_size": DEFAULT_BATCH_SIZE,
            "optimizer": {
                "type": "Adam",
                "params": {"lr": 1e-3, "betas": [0.8, 0.999], "eps": 1e-8, "weight_decay": 3e-7},
            },
            "scheduler": {
                "type": "WarmupLR",
                "params": {"warmup_min_lr": 0, "warmup_max_lr": 1e-3, "warmup_num_steps": 1000},
            },
            "gradient_clipping": 1.0,
        }

    def model(self, train: Split) -> nn.Module:
        """Build the model on the CPU, from PyTorch's global random state."""
        return LeNet()

    def optimizer(
        self, model: nn.Module, steps: int
    ) -> tuple[Optimizer | None, LRScheduler | None]:
        """Return what replaces the config's, for a model on its device and a run of ``steps``."""
        return None, None

    def inputs(
        self, images: torch.Tensor, seed: int, epoch: int
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a function from indices of ``images`` to the model's input in this epoch.

        It depends on its arguments alone, so any rank, and a resumed run, gets the same pixels.
        """
        return lambda indices: normalize(images[indices])

    def predict(self, model: Callable[..., torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        """Return the logits for uint8 test images."""
        return model(normalize(images))


@dataclass(frozen=True)
class MoEOptions:
    """The example's flags. ``num_experts`` has one entry for each layer of experts."""

    ep_world_size: int = 1
    num_experts: tuple[int, ...] = (1,)
    mlp_type: str = "standard"
    top_k: int = 1
    min_capacity: int = 0
    noisy_gate_policy: str | None = None
    param_group: bool = False
    """Asks for experts in a parameter group of their own, which both engines always make."""

    def check(self, world_size: int, stage: int, engine: str) -> None:
        """Raise :class:`ConfigError` if options that are each valid can't run together."""
        ranks = self.ep_world_size
        if world_size % ranks:
            sizes = ", ".join(str(n) for n in range(1, world_size + 1) if world_size % n == 0)
            raise ConfigError(
                f"--ep-world-size is {ranks}, but must divide the number of ranks, {world_size}: "
                f"use one of {sizes}, or start other ranks"
            )
        for count in self.num_experts:
            if count < self.top_k:
                raise ConfigError(
                    f"--num-experts has {count}, but --top-k {self.top_k} needs at least "
                    f"{self.top_k} in every layer"
                )
            if count % ranks:
                raise ConfigError(
                    f"--num-experts has {count}, which {ranks} ranks (--ep-world-size) cannot "
                    f"share evenly: use a multiple of {ranks}"
                )
        if self.noisy_gate_policy == "RSample" and self.top_k == 2:
            raise ConfigError("--noisy-gate-policy RSample needs --top-k 1: use that, or Jitter")
        if engine == "deepspeed" and stage == 3:
            raise ConfigError(
                "DeepSpeed's experts do not work at stage 3: use --stage 0, 1 or 2, "
                "or --engine torch"
            )


class MoENet(nn.Module):
    """LeNet with layers of experts before its last layer. Each expert is one linear layer.

    Build it on every rank. One seed gives the same weights on both engines and any ranks. With
    ``ep_world_size=1`` and the torch engine it needs no process group, and loads the exported
    weights of any run with the same experts.
    """

    def __init__(self, options: MoEOptions, engine: str) -> None:
        super().__init__()
        self.options = options
        self.features = nn.Sequential(*list(LeNet())[:-1])
        # As in the example, all experts start as copies of this one, and residual layers share it.
        expert = nn.Linear(_WIDTH, _WIDTH)
        layer = _layer_maker(options, engine)
        self.mixtures = nn.ModuleList(layer(_WIDTH, expert, n) for n in options.num_experts)
        self.classifier = nn.Linear(_WIDTH, 10)
        self.balance_losses: list[torch.Tensor] = []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.features(images)
        self.balance_losses = []
        layer: Any
        for layer in self.mixtures:
            if self.options.top_k == 1 and not isinstance(layer, MixtureOfExperts):
                # DeepSpeed refuses more seats than tokens, though the extra ones change nothing.
                layer.deepspeed_moe.gate.min_capacity = min(self.options.min_capacity, len(x))
            x, balance, *_ = layer(x)
            self.balance_losses.append(balance)
        return self.classifier(x)

    def auxiliary_loss(self) -> torch.Tensor:
        """What to add to the loss of the last forward pass."""
        return _BALANCE_WEIGHT * torch.stack(self.balance_losses).sum()


def _layer_maker(options: MoEOptions, engine: str) -> Callable[..., nn.Module]:
    """This engine's layer of experts. Both take the keywords of DeepSpeed's."""
    if engine == "deepspeed":
        layer = partial(
            load_deepspeed(current_device()).moe.layer.MoE, ep_size=options.ep_world_size
        )
    else:
        mesh = expert_mesh(options.ep_world_size) if options.ep_world_size > 1 else None
        layer = partial(MixtureOfExperts, mesh=mesh)
    return partial(
        layer,
        k=options.top_k,
        min_capacity=options.min_capacity,
        noisy_gate_policy=options.noisy_gate_policy,
        use_residual=options.mlp_type == "residual",
    )
