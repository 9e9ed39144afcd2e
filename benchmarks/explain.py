"""How long `opshim explain` takes on large logs: python benchmarks/explain.py [MEGABYTES]"""

import io
import sys
import tempfile
import time
import tracemalloc

from opshim.tools.explain import explain

WARNING = (
    "UserWarning: The operator 'aten::lerp.Scalar_out' is not currently supported on the DML "
    "backend and will fall back to run on the CPU. This may have performance implications.\n"
)
STEP = "2025-03-01 10:20:30,123 INFO step {0} loss 0.{0} lr 3e-4 tokens/s 1{0}\n"
LOGS = {
    "a training log": (STEP, "utf-8"),
    "the same in UTF-16": (STEP, "utf-16-le"),
    "progress bars": (
        "\r\x1b[32m 42%|\u2588\u2588\u258d   | {0}/9999 [00:12<00:30, 3it/s]",
        "utf-8",
    ),
    "one endless line": ("x{0}", "utf-8"),
    "a warning on every line": ("train.py:{0}: " + WARNING, "utf-8"),
}


def main(megabytes: int) -> None:
    explain(io.BytesIO(WARNING.encode()))  # imports torch, which is no part of the scan
    for name, (line, encoding) in LOGS.items():
        block = "".join(map(line.format, range(5000))).encode(encoding)
        with tempfile.TemporaryFile() as file:
            while file.tell() < megabytes * 10**6:
                file.write(block)
            file.write(WARNING.encode(encoding))
            file.seek(0)
            start = time.process_time()
            (gap,) = explain(file).gaps
            seconds = time.process_time() - start
            file.seek(0)
            tracemalloc.start()
            explain(file)
            peak = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
        print(f"{name:<25}{seconds:5.1f} CPU s {peak:5.0f} MB at most  {gap.count:,} messages")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
