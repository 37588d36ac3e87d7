"""Records the outputs of a PyTorch module's submodules, as a reference for `mlx compare`.

Copy this file beside your model. It needs torch and safetensors.

    from record_modules import record

    with record(model.eval(), "reference.safetensors", ["layers.*", "norm"]) as keep:
        keep("input", x)
        keep("output", model(x))
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

import torch
from safetensors.torch import save_file


def first_tensor(value: Any) -> torch.Tensor | None:
    """A module's main result, which may come first in a tuple, a list or a mapping."""
    if isinstance(value, torch.Tensor):
        return value
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((tensor for tensor in map(first_tensor, parts) if tensor is not None), None)


@contextmanager
def record(
    model: torch.nn.Module,
    path: str | PathLike[str],
    patterns: str | Sequence[str] = "*",
    *,
    repeats: bool = False,
) -> Iterator[Callable[[str, Any], None]]:
    """Saves the output of each submodule whose name matches a shell pattern, in the order of the calls.

    It yields a function that adds any other tensor. A name that comes again is saved as `name#2`,
    then `name#3`, as `mlx_rs::compare::tap` does. Nothing is saved if the block raises.

    A container that only repeats its last recorded child is left out, and so is a `Dropout` or an
    `Identity` that repeats the tensor before it, unless a pattern is its exact name or `repeats` is set.
    """
    tensors: dict[str, torch.Tensor] = {}
    uses: Counter[str] = Counter()

    def keep(name: str, value: Any) -> None:
        if (tensor := first_tensor(value)) is not None:
            uses[name] += 1
            # A copy, because a later layer may work in place.
            copy = tensor.detach().to("cpu", copy=True).contiguous()
            tensors[name if uses[name] == 1 else f"{name}#{uses[name]}"] = copy

    def is_repeat(name: str, tensor: torch.Tensor | None) -> bool:
        if tensor is None or not tensors:
            return False
        last_name, last = next(reversed(tensors.items()))
        passes_on = isinstance(modules[name], torch.nn.Dropout | torch.nn.Identity)
        return (passes_on or last_name.startswith(f"{name}.")) and torch.equal(last, tensor.cpu())

    def keep_output(name: str, output: Any) -> None:
        if repeats or name in patterns or not is_repeat(name, first_tensor(output)):
            keep(name, output)
        else:
            # A later call still gets the number that a port's tap gives it.
            uses[name] += 1

    modules = {name: module for name, module in model.named_modules() if name}
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {name for name in modules if fnmatchcase(name, pattern)}
        if not matches and pattern != "*":
            raise ValueError(f"no submodule matches {pattern!r}")
        chosen |= matches

    with torch.no_grad(), ExitStack() as hooks:
        for name in chosen:
            hook = modules[name].register_forward_hook(lambda _m, _in, y, name=name: keep_output(name, y))
            hooks.callback(hook.remove)
        yield keep
    if not tensors:
        raise RuntimeError("nothing was recorded: call the model inside the `with` block")
    save_file(tensors, path, {"order": json.dumps(list(tensors)), "torch": torch.__version__})
