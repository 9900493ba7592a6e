"""Segments the Decathlon's hippocampus set over three sites, and measures what volumes cost.

python -m benchmarks.volumes sites Task04_Hippocampus work    # makes work/hospitals
python -m benchmarks.volumes joint work                       # with its baselines
python -m benchmarks.volumes deployed work                    # four processes on localhost
python -m benchmarks.volumes memory work
python -m benchmarks.volumes series FOLDER ...                # needs SimpleITK
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

from fastkl.data.volumes import series

SITES = {"north": (0.6, 1.0, 1.0), "east": (0.3, 0.6, 40.0), "west": (0.1, 1.7, 0.01)}
"""Each one's share of the cases, and its scanner's gamma and gain."""
STUDY = """\
data = "volumes"
classes = ["background", "anterior", "posterior"]
modalities = ["MR"]
spacing = [1.0, 1.0, 1.0]
patch = [32, 48, 32]
privacy = "none"
evaluations = 2
"""
FASTKL = sys.executable, "-m", "fastkl"


def sites(source: Path, work: Path) -> None:
    """It takes the cases that have an image and a mask of one small size."""
    folders = [next(source.glob(f"{kind}*r"), source / kind) for kind in ("images", "labels")]
    files = [[folder / f.name for folder in folders] for f in sorted(folders[0].glob("h*.nii.gz"))]
    pairs = [list(map(nibabel.load, pair)) for pair in files if pair[1].exists()]
    pairs = [(x, y) for x, y in pairs if x.shape == y.shape and max(x.shape) < 100]
    ends = np.cumsum([share for share, *_ in SITES.values()])[:-1] * len(pairs)
    parts = np.split(np.random.default_rng(0).permutation(len(pairs)), ends.round().astype(int))
    for (site, (_, gamma, gain)), part in zip(SITES.items(), parts, strict=True):
        for image, mask in (pairs[index] for index in part):
            values = image.get_fdata(dtype=np.float32).clip(0)
            values = gain * values.max() * (values / values.max()) ** gamma
            _save(work / "hospitals" / site, Path(image.get_filename()).name, values, mask)
        print(f"{site}: {len(part)} cases")


def joint(work: Path) -> None:
    data = "--data", "sites", "--root", work / "hospitals"
    subprocess.run([*FASTKL, "train", *data, "--baselines", "--out", work / "run"], check=True)


def deployed(work: Path) -> None:
    (work / "study.toml").write_text(STUDY)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    net, out = work / "net", work / "deployed"
    members = "--sites", ",".join(sorted(SITES)), "--address", address
    subprocess.run(
        [*FASTKL, "network", "init", work / "study.toml", *members, "--out", net], check=True
    )
    commands = [["serve", net / "coordinator", "--out", out / "coordinator"]] + [
        ["join", net / site, "--root", work / "hospitals" / site, "--out", out / site]
        for site in SITES
    ]
    processes = [subprocess.Popen([*FASTKL, *command]) for command in commands]
    if {process.wait() for process in processes} != {0}:
        sys.exit("a member of the study failed")
    print("Dice", json.loads((out / "coordinator" / "result.json").read_text())["dice"])


def memory(work: Path) -> None:
    """One epoch on made-up volumes of 64×64×64, which would take 1.3 MB each in memory."""
    rng, mask = np.random.default_rng(0), np.zeros((64, 64, 64), np.uint8)
    mask[20:40, 20:40, 20:40] = 1
    for count in (50, 500):
        shutil.rmtree(root := work / f"memory-{count}", ignore_errors=True)
        for case in range(count):
            values = rng.integers(0, 100, mask.shape, np.uint8) + 50 * mask
            _save(root / "data", f"{case}.nii", values, nibabel.Nifti1Image(mask, np.eye(4)))
        data = "--data", "volumes", "--root", root / "data", "--out", root / "run"
        short = "--clients", "2", "--epochs", "1", "--patch", "32,32,32"
        process = subprocess.Popen([*FASTKL, "train", *data, *short], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the run failed")
        print(f"{count} volumes: {usage.ru_maxrss / 1024:.0f} MiB at the peak")


def compare_series(*folders: Path) -> None:
    import SimpleITK as sitk

    for folder in folders:
        theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
        affine = np.eye(4)
        affine[:3, :3] = np.reshape(theirs.GetDirection(), (3, 3)) * theirs.GetSpacing()
        affine[:3, 3] = theirs.GetOrigin()
        grid = series.header(folder).grid
        apart = np.diag([-1, -1, 1, 1]) @ affine - grid.affine  # ITK's axes are LPS.
        corners = np.array(np.meshgrid(*([0, side - 1] for side in grid.shape), 1)).reshape(4, -1)
        values = sitk.GetArrayFromImage(theirs).T.astype(np.float32)
        equal = np.array_equal(series.values(series.header(folder))[0], values)
        furthest = np.linalg.norm(apart @ corners, axis=0).max()
        print(f"{folder.name}: {grid}, values equal: {equal}, corners within {furthest:.1e} mm")


def _save(folder: Path, name: str, values: np.ndarray, mask: nibabel.Nifti1Image) -> None:
    for kind, volume in (("images", nibabel.Nifti1Image(values, mask.affine)), ("masks", mask)):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        nibabel.save(volume, folder / kind / name)


if __name__ == "__main__":
    commands = {each.__name__: each for each in (sites, joint, deployed, memory)}
    (commands | {"series": compare_series})[sys.argv[1]](*map(Path, sys.argv[2:]))
