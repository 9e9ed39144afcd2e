"""`opshim.audit()`: one training step of a copy of a model, to learn what it needs."""

import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opshim._base.errors import InputError, UnsupportedOpError
from opshim._torch.trees import map_tree, own_tensors
from opshim.backends import live
from opshim.backends.registry import built_in
from opshim.devices import discovery
from opshim.devices.emulated import emulate
from opshim.report import Report
from opshim.session.patching import patch

_log = logging.getLogger(__name__)
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def audit(
    model: nn.Module,
    example_input: Any,
    device: torch.device | str | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    steps: int = 1,
    **options: Any,
) -> Report:
    """Run forward, backward and an optimizer step on `device`, and report every op.

    A copy is trained: the model, the input and the CPU's random state are left as they were.

    `example_input` is the model's one argument, a tuple of arguments or a dict of keywords.
    `device` defaults to the accelerator, else emulated DirectML. `loss` maps the model's output to
    a number; without it the output's own `loss` is used, or else every output gets a gradient.
    `options` go to `patch()`. A gap that nothing serves is in the report; other errors are raised.
    On a live out-of-tree backend, `verify` defaults to "once".
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"audit takes a torch.nn.Module, not {model!r:.80}")
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be a whole number from 1 up, not {steps!r}")
    target, notes = _choose(device)
    args, kwargs = _arguments(model, example_input)
    error = None
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        patch(**{"report": False, **audit_options(options, target)}) as session,
    ):
        try:
            train(_copy_of(model), args, kwargs, target, steps, loss, optimizer)
        except UnsupportedOpError as unserved:
            error = str(unserved)
    report = session.report
    return dataclasses.replace(report, notes=[*notes, *report.notes], error=error or report.error)


def audit_options(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """`options`, with the `verify` that an audit has on this device unless it is told otherwise."""
    backend = live.backend_of(device)
    if backend.emulated or backend.name in built_in() or options.get("trace") is False:
        return options
    return {"verify": "once", **options}


def train(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: torch.device,
    steps: int,
    loss: Callable[[Any], Tensor] | None = None,
    make_optimizer: MakeOptimizer = torch.optim.AdamW,
) -> None:
    """Move `model` to `device` and train it on one input."""
    model.to(device)
    optimizer = None
    for _ in range(steps):
        # Fresh each time, since a model may write to its input.
        step_args, step_kwargs = map_tree(lambda x: _input_on(device, x), (args, kwargs))
        output = model(*step_args, **step_kwargs)
        roots = [t for t in _tensors(loss(output) if loss else _loss_of(output)) if t.requires_grad]
        if not roots:
            continue
        # Made on the CPU, so that the report holds no op that the model did not call itself.
        seeds = [_seed_for(root).to(root.device) for root in roots]
        torch.autograd.backward(roots, seeds)
        # Only now, as a lazy module has no parameters before its first call.
        weights = [p for p in model.parameters() if p.grad is not None and not p.grad.is_sparse]
        if weights:
            optimizer = optimizer or make_optimizer(weights)
            optimizer.step()
        model.zero_grad()


def _choose(device: torch.device | str | None) -> tuple[torch.device, list[str]]:
    target = device if isinstance(device, torch.device) else discovery.device(device)
    if target.type not in ("cpu", "meta"):
        return target, []
    if device is not None:
        raise InputError(f"{target} has no gaps to audit: pass an accelerator or opshim.emulate()")
    return emulate("directml"), ["No accelerator was found, so DirectML was emulated."]


def unfit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Why the function does not take these arguments. Empty if it may."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # A TorchScript method has no signature to check.
    return ""


def _arguments(model: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spread a tuple, a list or a dict over `forward`, unless it only takes the thing whole."""
    refuses = partial(unfit, model.forward)
    if isinstance(example, Mapping):
        by_name = all(isinstance(key, str) for key in example) and not refuses(**example)
        return ((), dict(example)) if by_name or refuses(example) else ((example,), {})
    # A named tuple, such as a packed sequence, is one value.
    if type(example) is tuple and (not refuses(*example) or refuses(example)):
        return example, {}
    if type(example) is list and refuses(example):
        return tuple(example), {}
    return (example,), {}


def _copy_of(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {}
    for module in model.modules():
        # `weight_norm` and `prune` keep a computed weight, which deepcopy refuses.
        for tensor in own_tensors(module):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    try:
        twin = copy.deepcopy(model, dict(memo))
    except Exception:
        _log.debug("The model shares what cannot be copied", exc_info=True)
        twin = _copy_around_obstacles(model, memo)
    twin.zero_grad()
    return twin


def _copy_around_obstacles(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A copy that shares the attributes which cannot be copied, such as locks and open files."""
    modules = {id(module): module for module in model.modules()}
    for module in modules.values():
        for value in vars(module).values():
            try:
                copy.deepcopy(value, modules | memo)
            except Exception as error:
                _log.debug("A %s cannot be copied: %s", type(value).__name__, error)
                if not list(_tensors(value)) and not isinstance(value, nn.Module):
                    memo[id(value)] = value
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"audit trains a copy, and this model cannot be copied ({error}). "
            "Run a step of it under opshim.patch() instead"
        ) from error


def _input_on(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _loss_of(output: Any) -> Any:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return own if isinstance(own, Tensor) else output


def _tensors(output: Any) -> Iterator[Tensor]:
    parts: Iterable[Any] = ()
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping):
        parts = output.values()
    elif isinstance(output, (tuple, list)):
        parts = output
    elif isinstance(output, torch.distributions.Distribution) or dataclasses.is_dataclass(output):
        names = getattr(output, "__dataclass_fields__", None) or vars(output)
        parts = [getattr(output, name, None) for name in names]
    for part in parts:
        yield from _tensors(part)


def _seed_for(root: Tensor) -> Tensor:
    # Random, because equal gradients cancel out behind a softmax or a normalisation.
    values = torch.randn(root.shape, device="cpu") if root.dim() else torch.ones((), device="cpu")
    return (values / max(root.numel(), 1)).to(root.dtype)
