"""The programs for a GPU's matrix units, for the check that builds them without the GPU."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

from benchmarks.opencl import capture
from opshim.impls.opencl.products import makers
from opshim.impls.opencl.products.units import trials
from opshim.impls.opencl.runtime.api import empty, forget_plans, limits

aten = torch.ops.aten
NAME = "matrix-units"


def launches(folder: Path, **device: Any) -> list[capture.Captured]:
    """Those of every tile and direction in bfloat16, and of one product in float16."""
    with (
        capture.capturing(folder, NAME, **device) as launched,
        mock.patch.object(trials, "gain", return_value=10.0),
    ):
        units = makers.units_of(limits())
        if units is None:
            return []
        for tile, speed in units.tiles.items():
            with mock.patch.object(
                trials, "offered", return_value=replace(units, tiles={tile: speed})
            ):
                _contractions()
        with mock.patch.object(trials, "offered", return_value=units):
            x = empty((128, 128), torch.float16)
            x.mm(x)
            for features in units.walks:
                _attention(features)
    return launched


def _contractions() -> None:
    forget_plans()  # the same calls must reach the next tile
    x = empty((128, 128), torch.bfloat16)
    for a, b in ((x, x.T), (x, x), (x.T, x)):
        a.mm(b)
    image, weight = empty((2, 64, 8, 8), x.dtype), empty((64, 64, 3, 3), x.dtype)
    geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    aten.convolution_backward(image, image, weight, None, *geometry, [True, True, False])
    F.conv2d(image, weight[..., :1, :1])


def _attention(features: int) -> None:
    x = empty((1, 1, 64, features), torch.bfloat16)
    results = aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
    aten._scaled_dot_product_flash_attention_for_cpu_backward(x, x, x, x, *results, 0.0, False)
