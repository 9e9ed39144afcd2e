"""How each torch dtype is stored and computed in OpenCL C."""

import math
import struct
from typing import Any, NamedTuple

import torch

from opshim._base.errors import Declined


class CType(NamedTuple):
    storage: str
    compute: str
    code: str  # the struct module's letter for `compute`
    lowest: str
    highest: str


_INFINITIES = ("(-INFINITY)", "INFINITY")
C_TYPES = {
    torch.float32: CType("float", "float", "f", *_INFINITIES),
    torch.float64: CType("double", "double", "d", *_INFINITIES),
    # Few devices compute in half precision, but all of them can load and store it.
    torch.float16: CType("ushort", "float", "f", *_INFINITIES),
    torch.bfloat16: CType("ushort", "float", "f", *_INFINITIES),
    torch.int64: CType("long", "long", "q", "LONG_MIN", "LONG_MAX"),
    torch.int32: CType("int", "int", "i", "INT_MIN", "INT_MAX"),
    torch.int16: CType("short", "short", "h", "SHRT_MIN", "SHRT_MAX"),
    torch.int8: CType("char", "char", "b", "CHAR_MIN", "CHAR_MAX"),
    torch.uint8: CType("uchar", "uchar", "B", "0", "UCHAR_MAX"),
    torch.bool: CType("uchar", "uchar", "B", "0", "1"),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# From here on, a double rounds to an infinite float.
_FLOAT_OVERFLOW = float.fromhex("0x1.ffffffp127")


def c_type(dtype: torch.dtype) -> CType:
    try:
        return C_TYPES[dtype]
    except KeyError:
        raise Declined(f"the OpenCL kernels do not take {dtype}") from None


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """The integer dtype of the same width, for kernels that only move data."""
    if dtype.itemsize not in _BITS:
        raise Declined(f"the OpenCL kernels do not take {dtype}")
    return _BITS[dtype.itemsize]


def scalar(value: Any, dtype: torch.dtype) -> bytes:
    """A number as a kernel argument of the dtype's arithmetic type. Integers wrap around."""
    code = c_type(dtype).code
    if isinstance(value, torch.Tensor):
        value = value.item()
    if isinstance(value, complex):
        raise Declined("the OpenCL kernels do not take complex numbers")
    if dtype is torch.bool:
        return b"\1" if value else b"\0"
    if dtype.is_floating_point:
        if code == "f" and abs(value) >= _FLOAT_OVERFLOW:
            value = math.copysign(math.inf, value)
        return struct.pack(code, value)
    if not math.isfinite(value):
        raise Declined(f"{value} is not a {dtype}")
    return struct.pack(code.upper(), int(value) % (1 << 8 * dtype.itemsize))


def macros(name: str, dtype: torch.dtype) -> str:
    """The definitions that a kernel gets for the dtype that it calls `name`."""
    storage, compute, _, lowest, highest = c_type(dtype)
    quad = f"(*(__global const {storage}4*)((p) + (i)))"
    set_quad = f"(*(__global {storage}4*)((p) + (i))"
    load, store = "((p)[i])", f"((p)[i] = ({storage})(v))"
    load4, store4 = quad, f"{set_quad} = (v))"
    if dtype is torch.float16:
        load = "vload_half(i, (__global const half*)(p))"
        store = "vstore_half_rte((float)(v), i, (__global half*)(p))"
        load4 = "vloada_half4(0, (__global const half*)((p) + (i)))"
        store4 = "vstorea_half4_rte(v, 0, (__global half*)((p) + (i)))"
    elif dtype is torch.bfloat16:
        load, store = "bfloat_to_float((p)[i])", "((p)[i] = float_to_bfloat(v))"
        load4 = f"as_float4(convert_uint4({quad}) << 16)"
        store4 = f"{set_quad} = float4_to_bfloat4(v))"
    elif dtype is torch.bool:
        store, store4 = "((p)[i] = (v) != 0)", f"{set_quad} = min(v, (uchar4)(1)))"
    definitions = {
        "": storage,
        "_C": compute,
        "_C4": f"{compute}4",
        "_LOAD(p, i)": load,
        "_STORE(p, i, v)": store,
        "_LOAD4(p, i)": load4,
        "_STORE4(p, i, v)": store4,
        "_IS_FLOAT": int(dtype.is_floating_point),
        "_IS_BOOL": int(dtype is torch.bool),
        "_SIZE": dtype.itemsize,
        "_LOWEST": lowest,
        "_HIGHEST": highest,
    }
    return "".join(f"#define {name}{suffix} {text}\n" for suffix, text in definitions.items())
