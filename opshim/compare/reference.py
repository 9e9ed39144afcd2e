"""One call's inputs on the host, what the CPU makes of them, and how a device's answer differs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import has_storage, memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim._torch.strides import span
from opshim.backends.faults import dtype_name
from opshim.compare import tolerance
from opshim.compare.canonical import canonical, family, has_free_shape
from opshim.compare.tolerance import Tolerance, is_inexact
from opshim.impls.host import cpu_kernels, transfer
from opshim.impls.host.call import read_only, snapshot

_CPU = torch.device("cpu")
_TRIALS = 4
_MANY = 8
# Nothing is rounded inside these, so a jump in the result is never excused by one in the input.
_EXACT = (
    *("round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "heaviside"),
    *("eq", "ne", "lt", "le", "gt", "ge", "copy", "_to_copy"),
)


# Their results are uninitialised, or are not numbers that the CPU could confirm.
_UNCHECKABLE = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"),
        *("new_empty_strided", "_efficientzerotensor", "_unsafe_view", "_resize_output_"),
        *("_copy_from_and_resize", "is_set_to", "is_pinned", "_pin_memory", "record_stream"),
        *("_has_compatible_shallow_copy_type", "_fused_sdp_choice", "_make_dep_token"),
        *("_assert_async", "_assert_tensor_metadata", "_functional_assert_async"),
    )
)


@cache
def is_checkable(op: Op) -> bool:
    """Whether the op computes values, and can be run a second time without harm."""
    schema = describe(op)
    if schema.is_view or schema.is_inplace_view or not (schema.returns or schema.written):
        return False
    talks = "c10d" in op.namespace or op.namespace == "profiler"
    return not talks and op.name().partition(".")[0] not in _UNCHECKABLE


def read(tensor: Tensor) -> Tensor:
    """A host copy that relies on no kernel of the device but its plain copy."""
    return snapshot(tensor).resolve_conj().resolve_neg()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    # DirectML gives every view the offset 0, so the two halves of a tensor look like one place.
    if not tensor.numel() or not has_storage(tensor):
        return (id(tensor),)
    return memory_id(tensor), *transfer.place_of(tensor)


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(_bits(a), _bits(b))


def _bits(tensor: Tensor) -> Tensor:
    """The elements as integers: a NaN then equals itself, and every dtype can be compared."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8 if tensor.element_size() % 4 else torch.int32)


def _has_nonzero(tensor: Tensor) -> bool:
    # Not by its bits, which are set in -0.0.
    return bool((tolerance.widened(tensor) if is_inexact(tensor) else _bits(tensor)).any())


def _changes(before: Tensor, after: Tensor) -> int:
    """How many bytes lie in the elements that differ."""
    differs = (_bits(before) != _bits(after)).view(before.numel(), -1).any(1)
    return int(differs.sum()) * before.element_size()


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flat(item)]
    return [torch.tensor(value, device=_CPU) if isinstance(value, bool | int | float) else value]


class Reference:
    """Made before a call runs on the device. Raises if the CPU cannot run the call."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name() == "aten::_copy_from":
            op, args, kwargs = torch.ops.aten.copy_.default, (args[1], args[0]), {}
        self.op, self.args, self.kwargs = op, tuple(args), dict(kwargs)
        self._tensors = {id(t): t for t in tensors_in((*args, *kwargs.values()))}
        self._places = {key: _place(tensor) for key, tensor in self._tensors.items()}
        by_place = {self._places[key]: tensor for key, tensor in self._tensors.items()}
        self._before = {place: read(tensor) for place, tensor in by_place.items()}
        self._written = written_tensors(op, args, kwargs)
        if any(span(tensor) < tensor.numel() for tensor in self._written):
            raise Declined("several of the elements to write share their memory")
        self._aliases = {key: tensor.detach() for key, tensor in self._tensors.items()}
        # An opaque view may be a copy of its part of the base, which the backend must keep in step.
        bases = [t._base for t in self._written if t._base is not None and not has_storage(t)]
        self._bases = {id(base): read(base) for base in bases}
        self._arguments = describe(op).bind(*self._on_host(lambda tensor: tensor))
        outs = [self._arguments[name] for name in describe(op).outs]
        self._inputs = [t for t in self._before.values() if all(t is not o for o in outs)]
        self._expected, hosts = self._run(lambda tensor: tensor)
        #: The arguments to which the CPU gives new values.
        self._changed = [
            tensor
            for tensor, host in zip(self._written, hosts, strict=True)
            if not _identical(self._before[self._places[id(tensor)]], host)
        ]
        self._noise: list[Tensor | None] | None = None
        #: The difference is a lack of digits, which depends on the values and not on their layout.
        self.only_inaccurate = False

    def difference(self, result: Any) -> str | None:
        """What is wrong with the device's `result` and the state of the arguments, if anything."""
        if retyped := self._retyped_argument():
            return retyped
        actual = self._effects(result, self.args, self.kwargs)
        shares = self._shares(actual, (*self.args, *self.kwargs.values()))
        actual = [read(value) if isinstance(value, Tensor) else value for value in actual]
        found = self._wrong_result(actual) or self._stray_write() or self._unshared_write()
        if not found and shares and not self._shares(self._expected, self._before.values()):
            return "its result shares memory with an input, where the CPU's is a new tensor"
        return found

    def _retyped_argument(self) -> str | None:
        for key, tensor in self._tensors.items():
            was = self._before[self._places[key]].dtype
            if tensor.dtype != was:
                return f"it turns a {dtype_name(was)} argument into {dtype_name(tensor.dtype)}"
        return None

    def lost_write(self) -> str | None:
        """The one thing that can go wrong in a round trip: that its result does not arrive."""
        for tensor in () if self._is_random() else self._changed:
            if _identical(self._before[self._places[id(tensor)]], read(tensor)):
                return "it leaves its argument as it was"
        return self._unshared_write()

    def _unshared_write(self) -> str | None:
        """Whether what the call wrote is hidden from other tensors on the same memory."""
        for tensor in self._written:
            before, alias = self._before[self._places[id(tensor)]], self._aliases[id(tensor)]
            if not tensor.numel() or (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
                continue  # A tensor that is resized may move.
            if has_storage(tensor) and memory_id(tensor) == memory_id(alias):
                continue
            after, base = read(tensor), tensor._base
            if base is not None and id(base) in self._bases:
                # Counted, since an opaque view does not tell where in its base it lies.
                if _changes(self._bases[id(base)], read(base)) < _changes(before, after):
                    return "what it writes to a view does not reach the view's base"
            elif not _identical(after, read(alias)):
                return "what it writes does not reach the other views of its argument"
        return None

    def _shares(self, effects: list[Any], inputs: Iterable[Any]) -> bool:
        """Whether an op that writes nothing returns an input's memory as its first result."""
        first = effects[0] if effects and not self._written else None
        if not isinstance(first, Tensor) or first.layout is not torch.strided or not first.numel():
            return False
        dense = (tensor for tensor in tensors_in(inputs) if tensor.layout is torch.strided)
        return memory_id(first) in map(memory_id, dense)

    def is_telling(self) -> bool:
        """Whether agreement means much. Many wrong kernels are right on a tensor of zeros."""
        tensors = [value for value in self._expected if isinstance(value, Tensor)]
        only_writes = self._written and None not in describe(self.op).returns
        if only_writes and not self._changed:
            return False  # A write that changes nothing cannot be told from one that is lost.
        if not self._inputs or "zero" in family(self.op).replace("nonzero", ""):
            return True
        return any(_has_nonzero(tensor) for tensor in tensors[:1])

    def _on_host(self, change: Callable[[Tensor], Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        hosts = {place: change(tensor) for place, tensor in self._before.items()}
        call = read_only(self.args, self.kwargs, lambda tensor: hosts[self._places[id(tensor)]])
        return call.args, call.kwargs

    def _run(self, change: Callable[[Tensor], Tensor]) -> tuple[list[Any], list[Tensor]]:
        """The effects on the CPU, and the arguments that were written there."""
        written = {id(self._before[self._places[id(tensor)]]) for tensor in self._written}
        args, kwargs = self._on_host(lambda t: change(t.clone() if id(t) in written else t))
        # Checking a random op must not change the numbers that the program draws next.
        state = torch.default_generator.get_state()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = cpu_kernels.find(self.op)(*args, **kwargs)
        finally:
            self._drew = not torch.equal(state, torch.default_generator.get_state())
            torch.default_generator.set_state(state)
        return self._effects(result, args, kwargs), written_tensors(self.op, args, kwargs)

    def _effects(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The results, then the written arguments that are not among them."""
        schema = describe(self.op)
        results = list(result) if len(schema.returns) > 1 else [result][: len(schema.returns)]
        for index, name in enumerate(schema.returns):
            if name is not None:
                results[index] = schema.get(name, args, kwargs)
        wanted = schema.bind(args, kwargs).get("output_mask") or ()
        if len(wanted) == len(results):
            results = [value if keep else None for value, keep in zip(results, wanted, strict=True)]
        others = [schema.get(n, args, kwargs) for n in schema.written if n not in schema.returns]
        return _flat(results + others)

    def _comparable(self, effects: list[Any]) -> list[Any]:
        count = len(describe(self.op).returns)
        return canonical(self.op, self._arguments, effects[:count]) + effects[count:]

    def _is_random(self) -> bool:
        arguments = self._arguments
        resting = False in (arguments.get("training"), arguments.get("train"))
        tagged = describe(self.op).is_random and not resting and arguments.get("dropout_p") != 0
        return tagged or self._drew  # Other libraries seldom tag their ops.

    def _wrong_result(self, actual: list[Any]) -> str | None:
        if len(actual) != len(self._expected):
            return f"{len(actual)} results where the CPU gives {len(self._expected)}"
        for index, (got, want) in enumerate(zip(actual, self._expected, strict=True)):
            if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
                continue
            # The shapes of later results may be the backend's choice, but never an index's dtype.
            is_index = want.dtype == torch.int64 != got.dtype and got.numel()
            counts = is_index or (index == 0 and not has_free_shape(self.op))
            if counts and (message := tolerance.form_difference(got, want)):
                return message
        if self._is_random():
            return self._lost_draws(actual)
        expected = self._comparable(self._expected)
        try:
            actual = self._comparable(actual)
        except (RuntimeError, IndexError):
            return "its results do not fit together: an index is out of range or a shape is off"
        for index, (got, want) in enumerate(zip(actual, expected, strict=False)):
            if isinstance(want, Tensor) and (message := self._wrong_value(index, got, want)):
                return f"result {index + 1}: {message}" if index else message
        return None

    def _lost_draws(self, actual: list[Any]) -> str | None:
        """Any numbers may be right, but not the old ones, where the CPU changes most of many."""
        if not self._written or self._written[0].numel() < _MANY:
            return None
        before, expected = self._before[self._places[id(self._written[0])]], self._expected[0]
        if before.shape != expected.shape or not _identical(before, actual[0]):
            return None
        # Memory that is used again may already hold these very draws, after the same seed.
        is_flat = bool((before == before.flatten()[0]).all())
        changed = (before != expected).float().mean() > 0.9
        return "it leaves its argument as it was" if is_flat and changed else None

    def _wrong_value(self, index: int, actual: Tensor | None, expected: Tensor) -> str | None:
        if actual is None:
            return "it is undefined" if expected.numel() else None
        if message := tolerance.form_difference(actual, expected):
            return message
        if _identical(actual, expected):
            return None
        allowed = self._tolerance(expected)
        bad = tolerance.outliers(actual, expected, allowed, None)
        if bad.any() and is_inexact(expected) and family(self.op) not in _EXACT:
            bad = tolerance.outliers(actual, expected, allowed, self._slack(index, allowed))
        if not bad.any():
            return None
        self.only_inaccurate = tolerance.is_slight(actual, expected)
        return tolerance.describe_outliers(actual, expected, bad)

    def _tolerance(self, expected: Tensor) -> Tolerance:
        dtypes = [tensor.dtype for tensor in self._inputs if tensor.dim()]
        precision = tolerance.coarsest([expected.dtype, *dtypes])
        if precision == torch.float32 and self._may_use_tf32():
            precision = torch.float16
        if torch.Tag.pointwise in self.op.tags or "_foreach" in self.op.name():
            return Tolerance(precision, absolute=len(self._inputs) == 1 and self._is_curve())
        return Tolerance(precision, tolerance.reduction_length(self._inputs, expected))

    def _is_curve(self) -> bool:
        """Whether this is a function of one number, such as tanh, and not arithmetic."""
        second = [a.type for a in describe(self.op).arguments[1:2] if not a.is_out]
        return "number" not in second and "Tensor" not in second

    def _may_use_tf32(self) -> bool:
        if not any(tensor.is_cuda for tensor in self._tensors.values()):
            return False
        name = family(self.op)
        exact_products = torch.get_float32_matmul_precision() == "highest"
        return "conv" in name or ("mm" in name and not exact_products)

    def _slack(self, index: int, allowed: Tolerance) -> Tensor | None:
        """How far rounding alone can move each value, which is far where terms cancel.

        It is measured by running the CPU again on inputs that are off in their last digits.
        """
        if self._noise is None:
            self._noise = self._measure_noise()
        noise = self._noise[index]
        if noise is None:
            return None
        if torch.Tag.pointwise not in self.op.tags:
            # A few trials leave some elements of a large result quiet by chance.
            noise = noise.clamp(min=noise.median())
        is_short = torch.finfo(allowed.precision).bits < 32
        return noise * (2 if is_short else 4 + math.sqrt(allowed.length) / 4)

    def _measure_noise(self) -> list[Tensor | None]:
        generator = torch.Generator().manual_seed(0)

        def shaken(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            steps = torch.randint(2, tensor.shape, generator=generator, device=_CPU) * 2 - 1
            size = torch.finfo(tensor.dtype).eps * (1 if tensor.element_size() < 4 else 4)
            return (tolerance.widened(tensor) * (1 + size * steps.double())).to(tensor.dtype)

        expected = self._comparable(self._expected)
        noise: list[Tensor | None] = [None] * len(expected)
        for _ in range(_TRIALS):
            try:
                trial = self._comparable(self._run(shaken)[0])
            except (RuntimeError, IndexError):
                continue  # The shaken input left the op's domain.
            for index, (moved, still) in enumerate(zip(trial, expected, strict=True)):
                if isinstance(still, Tensor) and is_inexact(still) and moved.shape == still.shape:
                    shift = tolerance.widened(moved) - tolerance.widened(still)
                    shift, earlier = shift.abs().nan_to_num(0, 0, 0), noise[index]
                    noise[index] = shift if earlier is None else torch.maximum(shift, earlier)
        return noise

    def _stray_write(self) -> str | None:
        """Whether the call changed an input, or the memory between a written view's elements."""
        targets = [memory_id(tensor) for tensor in self._written]
        for key, tensor in self._tensors.items():
            if self._was_restrided(key):
                return "it changes the strides of the view that it should write to"
            before, sharers = self._before[self._places[key]], targets.count(memory_id(tensor))
            if not sharers and not _identical(before, read(tensor)) and not self._is_twin(tensor):
                return "it changes an input that it should only read"
            is_alone = sharers == 1 and any(tensor is target for target in self._written)
            has_gaps = is_alone and _skips_memory(tensor) and _skips_memory(before)
            if has_gaps and not _identical(_between(before), _between(read(tensor))):
                return "it writes outside the strided view that it was given"
        return None

    def _is_twin(self, tensor: Tensor) -> bool:
        """Whether an input changed along with a target: an opaque `detach()` names no base."""
        before = self._before[self._places[id(tensor)]]
        return not has_storage(tensor) and any(
            _identical(before, self._before[self._places[id(target)]])
            and _identical(read(tensor), read(target))
            for target in self._written
        )

    def _was_restrided(self, key: int) -> bool:
        tensor, given = self._tensors[key], self._aliases[key]
        if given.shape != tensor.shape or not _skips_memory(given):
            return False
        return span(given) != span(tensor)

    def restore(self) -> None:
        """Undo whatever the call did to its arguments."""
        for key, tensor in self._tensors.items():
            before = self._before[self._places[key]]
            has_moved = has_storage(tensor) and memory_id(tensor) != memory_id(self._aliases[key])
            if tensor.dtype != before.dtype or has_moved:
                tensor.data = self._aliases[key]
            if self._was_restrided(key):
                tensor.as_strided_(before.shape, self._aliases[key].stride())
            if tensor.shape != before.shape:
                tensor.resize_(before.shape)
            is_written = any(tensor is target for target in self._written)
            if not is_written and _identical(before, read(tensor)):
                continue
            if tensor.is_cpu:
                tensor.copy_(before)
            elif _skips_memory(tensor) and _skips_memory(before):
                transfer.write_back(_whole(tensor), _whole(before))
            else:
                transfer.write_back(tensor, before, by_span=True)


def _skips_memory(tensor: Tensor) -> bool:
    return span(tensor) > tensor.numel()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,))


def _between(tensor: Tensor) -> Tensor:
    """A copy of a view's span in which the view's own elements are zero."""
    image = _whole(tensor).clone()
    image.as_strided(tensor.shape, tensor.stride()).zero_()
    return image
