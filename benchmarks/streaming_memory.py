"""Peak memory while one pass streams a folder of images, for folders of several sizes.

Each size runs in a new process. Linux only: python -m benchmarks.streaming_memory
"""

import argparse
import io
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from PIL import Image

import fastkl

CLASSES = 10
BATCH = 64


def write(root: Path, count: int) -> None:
    image = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(image, "PNG")
    for index in range(count):
        folder = root / "train" / f"class{index % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index:06}.png").write_bytes(image.getvalue())


def megabytes(process: int | str, file: str, *fields: str) -> float:
    text = Path(f"/proc/{process}/{file}").read_text()
    return sum(map(int, re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+)", text, re.M))) * 1024 / 1e6


def one_pass(root: Path, size: int, workers: int) -> tuple[int, float, float, float]:
    # A spawned process would spawn its own workers too, where a user's script forks them.
    multiprocessing.set_start_method("fork", force=True)
    images = fastkl.data.load("classes", root, "all", size=size, stream=True)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    read, in_workers = 0, 0.0
    for step, (pixels, _) in enumerate(images.batches(order.split(BATCH), workers)):
        read += len(pixels)
        if step % 10 == 0:
            # A forked worker's resident size would count its parent's pages again.
            own = (
                megabytes(child.pid, "smaps_rollup", "Private_Clean", "Private_Dirty")
                for child in multiprocessing.active_children()
            )
            in_workers = max(in_workers, sum(own))
    return read, megabytes("self", "status", "VmHWM"), in_workers, images.nbytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    print("| Images | Main process, MB | Workers, MB | The pixels if held in memory, MB |")
    print("| --- | --- | --- | --- |")
    for count in arguments.counts:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as root, pool:
            write(Path(root), count)
            found = pool.submit(one_pass, Path(root), arguments.size, arguments.workers).result()
        print("| {:,} | {:,.0f} | {:,.0f} | {:,.0f} |".format(*found), flush=True)


if __name__ == "__main__":
    main()
