import json

import pytest

from opshim.cli import main
from opshim.compat.collectives import path_for_rank
from opshim.report import Report
from tests.shared.two_ranks import check_two_ranks, reduced_bytes
from tests.support import require


@pytest.mark.parametrize(
    "device, flags",
    [
        ("emulated", ["--emulate", "directml"]),
        pytest.param("vulkan", ["--backend", "vulkan", "--no-trace"], marks=pytest.mark.slow),
        pytest.param("opencl", ["--backend", "opencl"], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_reach_the_weights_of_one_process(tmp_path, capsys, device, flags):
    if device == "vulkan":
        require("torchvulkan")
    paths = check_two_ranks(tmp_path, device, flags)
    assert main(["report", *map(str, paths), "--format", "json"]) == 0
    merged = Report.from_dict(json.loads(capsys.readouterr().out))
    assert reduced_bytes(merged) == sum(reduced_bytes(Report.load(path)) for path in paths)


@pytest.mark.parametrize(
    "rank, ranks, name", [("1", "2", "r.rank1.md"), ("0", "1", "r.md"), ("../x", "2", "r.md")]
)
def test_each_of_several_ranks_has_its_own_path(monkeypatch, rank, ranks, name):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert path_for_rank("r.md") == name
