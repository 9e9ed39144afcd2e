"""A replayed call must tell apart all that the call itself would."""

import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.complex64, torch.float8_e5m2],
)
@pytest.mark.parametrize("shape", [(), (0, 2), (1, 3, 2)])
def test_a_replayed_result_is_like_the_first(device, dtype, shape):
    x = torch.ones(shape).to(dtype).to(device)
    x = x.permute(*reversed(range(x.dim()))) if shape else x
    seen = []
    for _ in range(4):
        y = x.clone()
        nbytes = y.untyped_storage().nbytes()
        seen.append((y.device, y.dtype, y.shape, y.stride(), nbytes, y.cpu().tolist()))
    assert seen == seen[:1] * 4
    with torch.inference_mode():
        assert x.clone().is_inference()


def test_a_replayed_result_can_grow_and_frees_its_memory(device):
    x = torch.arange(4.0).to(device)
    before = torch.opencl.memory_allocated()
    for _ in range(4):
        y = x.clone()
        view = y[1:]
        assert y.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
        assert view.tolist() == [1, 2, 3]
    del y, view
    assert torch.opencl.memory_allocated() <= before


CHANGES = {
    "shape": lambda parts: parts[4][:1],
    "strides": lambda parts: parts[4].t(),
    "offset": lambda parts: torch.cat([parts[4], -parts[4]])[2:],
    "alias": lambda parts: parts[3].view(2, 2),
    "twice": lambda parts: parts[3],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_long_list_that_differs_in_the_middle(device, change):
    def run(where):
        parts = [(torch.arange(4.0) + i).view(2, 2).to(where) for i in range(14)]
        for changed in (False, False, False, True, True, True, False):
            given = [*parts[:4], CHANGES[change](parts) if changed else parts[4], *parts[5:]]
            torch._foreach_add_(given, 1.0)
            yield [t.to("cpu", copy=True) for t in given]

    assert_close(list(run(device)), list(run("cpu")))


@pytest.mark.parametrize(
    "split",
    [lambda x: x.chunk(3, 1), lambda x: x.split([1, 3], 1), lambda x: x.unbind(1)],
)
def test_remembered_splits(device, split):
    host = torch.arange(24.0).view(2, 3, 4)
    x = host.to(device)
    for row in (0, 0, 1):
        assert_close([part.cpu() for part in split(x[row])], list(split(host[row])))


def test_split_sizes_along_two_dimensions(device):
    host = torch.arange(9.0).view(3, 3)
    for dim in (0, 1, 0, 1):
        parts = host.to(device).split([1, 2], dim)
        assert_close([part.cpu() for part in parts], list(host.split([1, 2], dim)))
