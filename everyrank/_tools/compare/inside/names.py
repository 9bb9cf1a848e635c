"""Find the models that a script trains, and name their tensors as if nothing wrapped them."""

import gc
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}


class Models:
    def __init__(self) -> None:
        self.tops: list[nn.Module] = []
        self.called: dict[int, nn.Module] = {}
        self.loose: dict[str, Tensor] = {}

    def include(self, tensors: Iterable[Tensor]) -> None:
        """Know the outermost module that holds each. The script may never call that one."""
        known = {id(tensor) for _, tensor in self.parameters()}
        used = [parameter for model in self.called.values() for parameter in model.parameters()]
        if not (new := [tensor for tensor in (*tensors, *used) if id(tensor) not in known]):
            return
        alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        alive = [module for module in alive if "_modules" in vars(module)]
        alive += self.called.values()  # After gc.freeze(), the search finds nothing.
        inner = {id(child) for module in alive for child in module.children()}
        holders: dict[int, nn.Module] = {}
        tops = [module for module in alive if id(module) not in inner]
        for top in sorted(tops, key=lambda top: len(list(top.parameters()))):
            holders.update(dict.fromkeys(map(id, top.parameters()), top))
        for tensor in new:
            if (holder := holders.get(id(tensor))) is None:
                self.loose[f"the optimizer's tensor number {len(self.loose) + 1}"] = tensor
            elif not any(holder is top for top in self.tops):
                self.tops.append(holder)

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each with the start of its tensors' names."""
        for number, top in enumerate(self.tops, 1):
            while isinstance(top, DistributedDataParallel | nn.DataParallel):
                top = top.module
            for name, module in top.named_modules(remove_duplicate=False):
                parts = [part for part in name.split(".") if part and part not in _WRAPPERS]
                start = f"model {number}'s " * (number > 1)
                yield start + "".join(f"{part}." for part in parts), module

    def replicas(self) -> int:
        """Over how many ranks DDP spreads them, if it does."""
        every = (module for top in self.tops for module in top.modules())
        wrappers = (module for module in every if isinstance(module, DistributedDataParallel))
        return max((wrapper.process_group.size() for wrapper in wrappers), default=0)

    def parameters(self) -> list[tuple[str, Tensor]]:
        named: list[tuple[str, Tensor]] = [
            (start + name, parameter)
            for start, module in self.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        return [*named, *self.loose.items()]

    def buffers(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for start, module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                yield start + name, module, name, buffer
