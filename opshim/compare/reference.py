"""What the CPU makes of one call, and how a device's answer differs."""

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._torch.arguments import CPU, memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.compare import noise, tolerance
from opshim.compare.canonical import FREE_SHAPE, canonical, family
from opshim.compare.saved import SavedArguments, bits, identical, read
from opshim.compare.tolerance import Tolerance, is_inexact
from opshim.impls.host import cpu_kernels

_log = logging.getLogger(__name__)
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


def _has_nonzero(tensor: Tensor) -> bool:
    # Not by its bits, which are set in -0.0.
    return bool((tolerance.widened(tensor) if is_inexact(tensor) else bits(tensor)).any())


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flat(item)]
    return [torch.tensor(value, device=CPU) if isinstance(value, bool | int | float) else value]


class Reference(SavedArguments):
    """Made before a call runs on the device. Raises if the CPU cannot run the call."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name() == "aten::_copy_from":
            op, args, kwargs = torch.ops.aten.copy_.default, (args[1], args[0]), {}
        super().__init__(op, args, kwargs)
        self._arguments = describe(op).bind(*self.on_host(lambda tensor: tensor))
        outs = [self._arguments[name] for name in describe(op).outs]
        self._inputs = [t for t in self.copies.values() if all(t is not o for o in outs)]
        self._expected, hosts = self._run(lambda tensor: tensor)
        #: The arguments to which the CPU gives new values.
        self._changed = [
            tensor
            for tensor, host in zip(self.written, hosts, strict=True)
            if not identical(self.before(tensor), host)
        ]
        self._noise: list[Tensor | None] | None = None
        #: The difference is a lack of digits, which depends on the values and not on their layout.
        self.only_inaccurate = False

    def difference(self, result: Any) -> str | None:
        """What is wrong with the device's `result` and the state of the arguments, if anything."""
        if retyped := self.retyped_argument():
            return retyped
        actual = self._effects(result, self.args, self.kwargs)
        shares = self._shares(actual, (*self.args, *self.kwargs.values()))
        actual = [read(value) if isinstance(value, Tensor) else value for value in actual]
        found = self._wrong_result(actual) or self.stray_write() or self.unshared_write()
        if not found and shares and not self._shares(self._expected, self.copies.values()):
            return "its result shares memory with an input, where the CPU's is a new tensor"
        return found

    def lost_write(self) -> str | None:
        """The one thing that can go wrong in a round trip: that its result does not arrive."""
        for tensor in () if self._is_random() else self._changed:
            if identical(self.before(tensor), read(tensor)):
                return "it leaves its argument as it was"
        return self.unshared_write()

    def _shares(self, effects: list[Any], inputs: Iterable[Any]) -> bool:
        """Whether an op that writes nothing returns an input's memory as its first result."""
        first = effects[0] if effects and not self.written else None
        if not isinstance(first, Tensor) or first.layout is not torch.strided or not first.numel():
            return False
        dense = (tensor for tensor in tensors_in(inputs) if tensor.layout is torch.strided)
        return memory_id(first) in map(memory_id, dense)

    def is_telling(self) -> bool:
        """Whether agreement means much. Many wrong kernels are right on a tensor of zeros."""
        tensors = [value for value in self._expected if isinstance(value, Tensor)]
        only_writes = self.written and None not in describe(self.op).returns
        if only_writes and not self._changed:
            return False  # A write that changes nothing cannot be told from one that is lost.
        if not self._inputs or "zero" in family(self.op).replace("nonzero", ""):
            return True
        return any(_has_nonzero(tensor) for tensor in tensors[:1])

    def _run(self, change: Callable[[Tensor], Tensor]) -> tuple[list[Any], list[Tensor]]:
        """The effects on the CPU, and the arguments that were written there."""
        written = {id(self.before(tensor)) for tensor in self.written}
        args, kwargs = self.on_host(lambda t: change(t.clone() if id(t) in written else t))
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
            counts = is_index or (index == 0 and family(self.op) not in FREE_SHAPE)
            if counts and (message := tolerance.form_difference(got, want)):
                return message
        if self._is_random():
            return self._lost_draws(actual)
        expected = self._comparable(self._expected)
        try:
            actual = self._comparable(actual)
        except (RuntimeError, IndexError) as error:
            raise_if_signalled(error)
            _log.debug("The results of %s cannot be compared", self.op._name, exc_info=True)
            return "its results do not fit together: an index is out of range or a shape is off"
        for index, (got, want) in enumerate(zip(actual, expected, strict=False)):
            if isinstance(want, Tensor) and (message := self._wrong_value(index, got, want)):
                return f"result {index + 1}: {message}" if index else message
        return None

    def _lost_draws(self, actual: list[Any]) -> str | None:
        """Any numbers may be right, but not the old ones, where the CPU changes most of many."""
        if not self.written or self.written[0].numel() < _MANY:
            return None
        before, expected = self.before(self.written[0]), self._expected[0]
        if before.shape != expected.shape or not identical(before, actual[0]):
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
        if identical(actual, expected):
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
        if not any(tensor.is_cuda for tensor in self.tensors.values()):
            return False
        name = family(self.op)
        exact_products = torch.get_float32_matmul_precision() == "highest"
        return "conv" in name or ("mm" in name and not exact_products)

    def _slack(self, index: int, allowed: Tolerance) -> Tensor | None:
        if self._noise is None:
            expected = self._comparable(self._expected)
            self._noise = noise.measure(lambda how: self._comparable(self._run(how)[0]), expected)
        found, pointwise = self._noise[index], torch.Tag.pointwise in self.op.tags
        return None if found is None else noise.slack(found, allowed, pointwise)
