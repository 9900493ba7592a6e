"""The GPU tests, then tuning, then the benchmarks. `make gpu-check` builds first, and runs this."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

TESTS = (
    "tests/ops",
    "tests/optim",
    "tests/privacy/test_mechanisms.py",
    "tests/comm",
    "tests/federated/test_methods.py",
)
BENCHMARKS = "pytest", "benchmarks", "--device=cuda", "--benchmark-quiet"
MOST_PROCESSES = 12


def run(*arguments):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def main():
    """Compiling takes most of the time, so the tests are shared out. Beside them, a run of the
    benchmarks whose times are thrown away fills the compilers' caches."""
    start, shards = time.monotonic(), min(MOST_PROCESSES, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(shards + 1) as pool:
        pool.submit(run, *BENCHMARKS, "-k", "ResNet")
        tests = [
            ("pytest", "-q", "-m", "gpu", f"--shard={i}/{shards}", *TESTS) for i in range(shards)
        ]
        results = list(pool.map(lambda arguments: run(*arguments), tests))
    for _, output in results:
        print(output, flush=True)
    for arguments in (["benchmarks.tune"], [*BENCHMARKS, "--table=build/benchmarks-gpu.md"]):
        results.append(run(*arguments))
        print(results[-1][1], flush=True)
    failed = any(code for code, _ in results)
    print(f"gpu-check {'FAILED' if failed else 'passed'} in {time.monotonic() - start:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
