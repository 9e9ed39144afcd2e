from tests.shared.two_ranks import check_two_ranks

LAUNCHER = """
from tests.opaque import backend
backend.load()
from opshim.cli import main
raise SystemExit(main())
"""


def test_two_ranks_without_storage_reach_the_weights_of_one_process(tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCHER, encoding="utf-8")
    check_two_ranks(tmp_path, "privateuseone", ["--backend", "directml"], opshim=["launch.py"])
