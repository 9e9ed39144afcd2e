from tests.support import run_python


def test_kernels_are_ranked_by_the_models_that_they_hold_back(tmp_path):
    flags = "--emulate", "directml", "--models", "LSTM", "GRU", "--folder", tmp_path
    done = run_python("-m", "coverage_reports", *flags)
    assert done.returncode == 0 and "2/2" in done.stderr, done.stderr
    page, index = (
        (tmp_path / name).read_text(encoding="utf-8") for name in ("directml.md", "README.md")
    )
    assert "Emulated" in page and "| [directml](directml.md) | emulated | 0 | 2 |" in index
    shared, own = "| `aten::lerp.Scalar_out` | 2 |", "| `aten::_thnn_fused_gru_cell` | 1 |"
    assert page.index(shared) < page.index(own)
