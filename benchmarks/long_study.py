"""The deep study's gossip, up to the length of the paper on KL-barycentric gossip.

    python -m benchmarks.long_study --data data --jobs 2

It needs a C++ compiler, as benchmarks/deep_study.py does. Finished runs are skipped, and the others
go on from their last checkpoint.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.deep_study import train
from fastkl.cli.studies import run
from fastkl.experiments import studies
from fastkl.report import studies as report

LENGTHS = studies.TUNING_STEPS, studies.PAPER_STEPS // 5, studies.PAPER_STEPS


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data")
    parser.add_argument("--out", type=Path, default=Path("runs/long"))
    parser.add_argument(
        "--steps", type=int, nargs="+", default=LENGTHS, help="rates are tuned on the fewest"
    )
    parser.add_argument("--method", action="append", default=[], help="only this one; repeatable")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    given = parser.parse_args(argv)
    torch.set_num_threads(1)
    table = studies.long(given.steps, given.method)
    entries = run(table, given.out, given.jobs, train, root=given.data)
    report.plot_long(entries, given.out / "accuracy-length.png")
    print(report.long(entries))


if __name__ == "__main__":
    main()
