"""The layouts to compare, each as the lines of PyTorch that build it.

The lines expect ``torch``, a ``model``, this rank's ``device`` and a process group. They leave
``model`` and ``optimizer``.
"""

import fnmatch
import math

from everyrank._tools.plan.models import Subject, block_lists
from everyrank._tools.plan.request import Request, Shape

# None of these steps makes a temporary copy, as AdamW's does unless it is fused.
_OPTIMIZERS = {
    "adamw": ("torch.optim.AdamW", "fused=True"),
    "momentum": ("torch.optim.SGD", "lr=0.01, momentum=0.9"),
    "sgd": ("torch.optim.SGD", "lr=0.01"),
}
# transformers' names for the ways to split a module, old and new.
_STYLES = {
    "colwise": "tp.ColwiseParallel()",
    "rowwise": "tp.RowwiseParallel()",
    "colwise_gather_output": "tp.ColwiseParallel(output_layouts=Replicate())",
    "colwise_rep": "tp.ColwiseParallel(output_layouts=Replicate())",
    "rowwise_split_input": "tp.RowwiseParallel(input_layouts=Replicate())",
    "rowwise_rep": "tp.RowwiseParallel(input_layouts=Replicate())",
    "embedding_rowwise": "tp.RowwiseParallel(input_layouts=Replicate())",
    "replicated_with_grad_allreduce": "tp.SequenceParallel(sequence_dim=2, use_local_output=True)",
}


def shapes(subject: Subject, request: Request) -> tuple[list[Shape], list[str]]:
    """Return those to rehearse, simplest first, and why any other is left out."""
    devices, local = request.devices, min(request.devices, request.per_machine)
    found, notes = [Shape(devices)], []
    if devices > 1:
        found.append(Shape(1, devices))
    if devices > local > 1:
        found.append(Shape(devices // local, local))
    if local > 1:
        degree, why = _tensor_degree(subject, request, local)
        found += [Shape(1, devices // degree, degree)] * (degree > 1)
        notes += [why] * bool(why)
    if not block_lists(subject.model):
        notes.append(
            "The model has no list of blocks, so nothing is checkpointed and FSDP gathers it whole."
        )
        return found, notes
    both = [Shape(s.replicas, s.shards, s.tensor, again) for s in found for again in (False, True)]
    return both, notes


def preparation(subject: Subject, request: Request, shape: Shape) -> list[str]:
    """Return the lines that need no device's memory."""
    lines = []
    containers = [
        f"*model.get_submodule({name!r}).children()" for name in block_lists(subject.model)
    ]
    if subject.config is not None:
        lines.append("model.config.use_cache = False")
    if shape.shards or shape.checkpointing:
        lines.append(f"blocks = [{', '.join(containers)}]")
    if shape.checkpointing:
        lines += [
            "from functools import partial",
            "from torch.utils.checkpoint import checkpoint",
            "for block in blocks:",
            "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
        ]
    lines += _casting(subject, request)
    if request.lora:
        keep = ", autocast_adapter_dtype=False" * (request.precision == "bfloat16")
        lines += [
            "from peft import LoraConfig, get_peft_model",
            f"lora = LoraConfig(r={request.lora}, target_modules='all-linear')",
            f"model = get_peft_model(model, lora{keep})",
        ]
    return lines + (_sharding(subject, request, shape) if shape.shards else [])


def code(subject: Subject, request: Request, shape: Shape) -> str:
    lines = preparation(subject, request, shape)
    if not shape.shards and shape.replicas > 1:
        lines += [
            "from torch.nn.parallel import DistributedDataParallel",
            "model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)",
        ]
    elif not shape.shards:
        lines.append("model.to(device)")
    kind, options = _OPTIMIZERS[request.optimizer]
    lines.append("trained = [p for p in model.parameters() if p.requires_grad]")
    if shape.zero:
        lines.append("from torch.distributed.optim import ZeroRedundancyOptimizer")
        lines.append(f"optimizer = ZeroRedundancyOptimizer(trained, {kind}, {options})")
    elif shape.tensor > 1:  # One fused step can't take tensors from two meshes.
        lines.append("groups = [[p for p in trained if p.device_mesh.ndim == n] for n in (1, 2)]")
        lines.append(f"optimizer = {kind}([dict(params=g) for g in groups], {options})")
    else:
        lines.append(f"optimizer = {kind}(trained, {options})")
    if autocasts(subject, request, shape):
        lines.append("# Run the forward pass under torch.autocast(device.type, torch.bfloat16).")
    imports = sorted(line for line in lines if line.startswith("from "))
    return "\n".join([*imports, *(line for line in lines if line not in imports)])


def autocasts(subject: Subject, request: Request, shape: Shape) -> bool:
    """FSDP's policy casts weights and not buffers, and batch norm takes only one type for both."""
    has_statistics = any(hasattr(module, "running_mean") for module in subject.model.modules())
    return request.precision == "mixed" and (not shape.shards or has_statistics)


def _casting(subject: Subject, request: Request) -> list[str]:
    """Every precision needs one: ``from_pretrained`` gives whatever type the file has."""
    if request.precision == "float32" or (request.precision == "mixed" and not request.lora):
        return ["model.float()  # It may have been loaded in 16 bits."]
    if subject.config is None:
        return ["model.bfloat16()" + "  # Cast its inputs too." * (not request.lora)]
    return [
        "for p in model.parameters():  # Not buffers: positions need float32.",
        "    p.data = p.data.bfloat16()",
    ]


def _sharding(subject: Subject, request: Request, shape: Shape) -> list[str]:
    lines = ["from torch.distributed import fsdp, init_device_mesh"]
    if shape.tensor > 1:
        sizes, names, mesh = (shape.shards, shape.tensor), ("shard", "tensor"), "mesh['shard']"
    else:
        sizes, names, mesh = (shape.replicas, shape.shards), ("replicate", "shard"), "mesh"
    if shape.replicas == shape.tensor == 1:
        lines.append(f"mesh = init_device_mesh(device.type, ({shape.shards},))")
    else:
        lines.append(f"mesh = init_device_mesh(device.type, {sizes}, mesh_dim_names={names})")
    if shape.tensor > 1:
        lines += _splitting(_tensor_plan(subject))
    policy = ""
    if request.precision == "mixed" and not autocasts(subject, request, shape):
        lines.append("policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)")
        policy = ", mp_policy=policy"
    return [
        *lines,
        "for unit in [*blocks, model]:",
        f"    fsdp.fully_shard(unit, mesh={mesh}{policy})",
    ]


def _splitting(plan: dict[str, str]) -> list[str]:
    lines = ["from torch.distributed.tensor import Replicate, parallel as tp", "plan = {}"]
    for style in dict.fromkeys(plan.values()):
        names = [name for name in plan if plan[name] == style]
        lines.append(f"plan |= dict.fromkeys({names}, {_STYLES[style]})")
    return [*lines, "tp.parallelize_module(model, mesh['tensor'], plan)"]


def _tensor_plan(subject: Subject) -> dict[str, str]:
    """The model's own plan, less what is absent or tied. Splitting one of a pair would untie it."""
    model, plan = subject.model, {}
    modules = dict(model.named_modules())
    whole = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
    for pattern, style in dict(getattr(model, "tp_plan", None) or {}).items():
        found = [modules[name] for name in fnmatch.filter(modules, pattern)]
        if found and all(whole.count(id(p)) == 1 for p in found[0].parameters()):
            plan[pattern] = style
    return plan


def _tensor_degree(subject: Subject, request: Request, local: int) -> tuple[int, str]:
    """Return the most ranks of a machine that the model can be split over, and why not more."""
    plan, no = _tensor_plan(subject), "No tensor parallelism:"
    if not any(style == "rowwise" or style.startswith("rowwise_") for style in plan.values()):
        return 1, f"{no} the model has no plan for it."
    if request.lora:
        return 1, f"{no} PyTorch's styles can't split LoRA's layers."
    if unknown := sorted(set(plan.values()) - _STYLES.keys()):
        return 1, f"{no} its plan uses {', '.join(unknown)}, which PyTorch has no style for."
    counts: dict[str, int] = {}
    config = subject.config.get_text_config() if subject.config else None
    for name in ("num_key_value_heads", "num_attention_heads"):
        if count := getattr(config, name, None):
            counts[f"{name} is {count}"] = count
    modules = dict(subject.model.named_modules())
    for pattern, style in plan.items():
        for name in fnmatch.filter(modules, pattern) if "wise" in style else ():
            side = "out_features" if "col" in style else "in_features"
            size = getattr(modules[name], "num_embeddings" if "embed" in style else side, None)
            if size is None:
                return 1, f"{no} its plan splits {name}, which is no linear layer."
            counts.setdefault(f"{name.rpartition('.')[2]} has {size} features", size)
    if (degree := math.gcd(local, *counts.values())) == local:
        return degree, ""
    why = f"{next(text for text, n in counts.items() if n % local)}, which {local} doesn't divide."
    return degree, f"{no} {why}" if degree == 1 else f"Tensor parallelism is over {degree}: {why}"
