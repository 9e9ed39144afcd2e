"""The extension, in a real Jupyter kernel."""

import os

from tests.support import ROOT, require


def test_the_device_lasts_from_cell_to_cell_and_gaps_are_shown(tmp_path):
    require("ipykernel")
    env = {**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    manager, client = require("jupyter_client.manager").start_new_kernel(env=env, cwd=tmp_path)

    def cell(code):
        """The cell's status, and all that it showed."""
        shown = []
        reply = client.execute_interactive(code, timeout=200, output_hook=shown.append)
        kinds = ("stream", "display_data", "execute_result", "error")
        return reply["content"]["status"], str(
            [m["content"] for m in shown if m["msg_type"] in kinds]
        )

    try:
        assert cell("%load_ext opshim") == ("ok", "[]")
        status, shown = cell("%opshim abacus")
        assert status == "error" and "unknown backend" in shown
        assert cell("%opshim --emulate ocl")[0] == "ok"
        assert cell("import torch; x = torch.zeros(2).cuda()")[0] == "ok"
        status, shown = cell("assert x.erfinv().device.type == 'emulated'")
        assert status == "ok" and "erfinv" in shown and "text/html" in shown
        assert cell("y = x.erfinv()") == ("ok", "[]")
        assert "erfinv" in cell("%opshim report")[1]
        assert cell("%opshim off") == ("ok", "[]")
        assert cell("x.erfinv()")[0] == "error"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
