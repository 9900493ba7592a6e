"""Several findings an image: three skewed sites beside pooled training, on mosaics of CIFAR-10.

python -m benchmarks.mosaics --data data/cifar10 --out runs/mosaics
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from fastkl.cli import app
from fastkl.data import list_images

FINDINGS = "airplane", "automobile", "bird", "dog", "frog", "ship"
SITES = {"east": 1500, "north": 900, "west": 600}
"""Each has two of the findings twenty times as often as the rest."""
UNKNOWN = 0.1
"""The share of the entries that are blank or uncertain."""
TILE = 16


def write(cifar: Path, root: Path) -> None:
    """A mosaic has four images, none of which is in another. The other classes are no finding."""
    rng, folders = np.random.default_rng(0), sorted((cifar / "train").iterdir())
    names, unused = [folder.name for folder in folders], list(map(list_images, folders))
    for number, (site, count) in enumerate(SITES.items()):
        common = FINDINGS[number :: len(SITES)]
        odds = np.array([20 if name in common else 1 if name in FINDINGS else 10 for name in names])
        (root / site / "images").mkdir(parents=True)
        lines = [",".join(["file", *FINDINGS])]
        for index in range(count):
            drawn, mosaic = (
                rng.choice(10, 4, p=odds / odds.sum()),
                Image.new("RGB", (2 * TILE,) * 2),
            )
            for place, label in enumerate(drawn):
                tile = Image.open(unused[label].pop()).resize((TILE, TILE), Image.Resampling.BOX)
                mosaic.paste(tile, (place % 2 * TILE, place // 2 * TILE))
            mosaic.save(root / site / "images" / f"{index}.png")
            cells = [str(int(names.index(name) in drawn)) for name in FINDINGS]
            cells = [rng.choice(["", "-1"]) if rng.random() < UNKNOWN else cell for cell in cells]
            lines.append(",".join([f"{index}.png", *cells]))
        (root / site / "labels.csv").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to fastkl train.")
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10, as class folders")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parser.parse_known_args()
    root, run = given.out / "sites", given.out / f"seed-{given.seed}"
    if not root.exists():
        write(given.data, root)
    data = "--data=sites", f"--root={root}", f"--labels={','.join(FINDINGS)}"
    app(["train", *data, "--baselines", f"--seed={given.seed}", f"--out={run}", *flags])


if __name__ == "__main__":
    main()
