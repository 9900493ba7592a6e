"""Tiny data sets, written in the formats of the real ones."""

import pickle
import struct

import numpy as np
from PIL import Image

from fastkl.data.loading import find
from fastkl.data.options import LoadOptions


def save(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, **options)


def for_training(layout, root, site="", **options):
    return find(layout, root, site).read(["train", "test"], LoadOptions(strict=True, **options))


def labelled(count, shape, classes, seed):
    """Brightness tells the classes apart."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(40, size=(count, *shape))
    return (noise + (labels * (200 // classes)).reshape(-1, *[1] * len(shape))).astype(
        np.uint8
    ), labels


def write_idx(root, name):
    folder = root / name / "raw"
    folder.mkdir(parents=True)
    for prefix, count in (("train", 200), ("t10k", 50)):
        pixels, labels = labelled(count, (28, 28), 10, count)
        header = struct.pack(">4I", 2051, count, 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        header = struct.pack(">2I", 2049, count)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            header + labels.astype(np.uint8).tobytes()
        )


def write_cifar(root, classes):
    if classes == 10:
        folder, prefix, meta = root / "cifar-10-batches-py", "", "batches.meta"
        batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    else:
        folder, prefix, meta, batches = (
            root / "cifar-100-python",
            "fine_",
            "meta",
            ["train", "test"],
        )
    folder.mkdir(parents=True)
    for seed, batch in enumerate(batches):
        pixels, labels = labelled(200 if batch == "train" else 40, (3072,), classes, seed)
        (folder / batch).write_bytes(
            pickle.dumps({"data": pixels, f"{prefix}labels": labels.tolist()})
        )
    names = [f"class {label}" for label in range(classes)]
    (folder / meta).write_bytes(pickle.dumps({f"{prefix}label_names": names}))


def disc(height, width, radius):
    rows, columns = np.ogrid[:height, :width]
    return (rows - height / 2) ** 2 + (columns - width / 2) ** 2 < radius**2


def write_masks(folder, count=40, shade=60):
    """As Kvasir-SEG has them: JPEG, of mixed sizes, with masks in three channels."""
    for index in range(count):
        mask = disc(40 + index % 3, 48, 5 + index % 13)[..., None].repeat(3, 2)
        save(folder / "images" / f"c{index}.jpg", (shade + 120 * mask).astype(np.uint8))
        save(folder / "masks" / f"c{index}.jpg", (255 * mask).astype(np.uint8), quality=95)


def write_classes(folder, names=("cat", "dog"), count=20, side=8, seed=0):
    pixels, labels = labelled(count * len(names), (side, side, 3), len(names), seed)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        save(folder / names[label] / f"{index}.png", image)


def write_standard(root):
    write_cifar(root, 10)
    write_cifar(root, 100)
    write_idx(root, "MNIST")
    write_idx(root, "FashionMNIST")
    write_masks(root / "Kvasir-SEG")
