"""Times the Triton kernel's candidate block sizes on this GPU, and records the fastest."""

import json
import math
import statistics
from unittest import mock

import torch

from benchmarks import one_client, timing
from benchmarks.one_client import Case
from fastkl.ops.step import tuning

# At ResNet-50's size, a fast GPU waits for the host whatever the block size.
CASES = Case("KLAdam", "240M", 0), Case("KLAdam", "240M"), Case("CorrectedAdam", "240M")


def seconds(blocks, device):
    """The geometric mean over the cases."""
    times = []
    with mock.patch.object(tuning, "blocks_for", return_value=blocks):
        for case in CASES:
            step = one_client.optimizer(case, one_client.parameters(case, device), "triton").step
            timing.seconds(step, 8)
            times.append(statistics.median(timing.seconds(step, 8) for _ in range(5)))
    return math.prod(times) ** (1 / len(times))


def tune(device, name):
    times = {blocks: seconds(blocks, device) for blocks in tuning.CANDIDATES}
    for blocks, time in times.items():
        print(f"{blocks}: {1000 * time:.3f} ms")
    recorded = json.loads(tuning.FILE.read_bytes()) | {name: min(times, key=times.get)}
    tuning.FILE.write_text(json.dumps(recorded, sort_keys=True) + "\n")


if __name__ == "__main__":
    tune(torch.device("cuda"), torch.cuda.get_device_name())
