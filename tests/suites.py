"""Running each suite in a process of its own, since a process has room for one backend."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
#: Longest first, so that the processes end together. The other suites run only by name.
DEFAULT = ("opencl", "emulated", "cli", "vulkan", "unit", "builtin")


def split(paths, folder):
    """The paths to test, by suite."""
    suites = {}
    for argument in paths:
        path = (folder / argument.partition("::")[0]).resolve()
        if TESTS.is_relative_to(path):
            for name in DEFAULT:
                suites.setdefault(name, []).append(str(TESTS / name))
        else:
            name = path.relative_to(TESTS).parts[0] if path.is_relative_to(TESTS) else ""
            suites.setdefault(name, []).append(argument)
    return suites


def run(suites, options):
    def one(paths):
        command = [sys.executable, "-m", "pytest", *options, *paths]
        # The processes fill the cores, so threads within each would only get in the way.
        env = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONIOENCODING": "utf-8"}
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    started, counts, statuses = time.monotonic(), Counter(), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = {pool.submit(one, paths): name for name, paths in suites.items()}
        for future in as_completed(names):
            done = future.result()
            output = done.stdout.decode("utf-8", errors="replace")
            print(f"\n##### {names[future]}: exit status {done.returncode}", flush=True)
            sys.stdout.buffer.write(done.stdout)
            last_line = output.strip().rpartition("\n")[2]
            for number, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", last_line):
                counts[outcome] += int(number)
            statuses.append(done.returncode)
    summary = ", ".join(f"{number} {outcome}" for outcome, number in counts.items())
    print(f"\n===== all suites: {summary} in {time.monotonic() - started:.0f}s =====")
    if set(statuses) - {pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED}:
        return pytest.ExitCode.TESTS_FAILED
    return min(statuses)
