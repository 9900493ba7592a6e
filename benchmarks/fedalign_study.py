"""`fastkl reproduce` for FedAlign's CNN on CIFAR-10, with the network's pass in C++.

    python -m benchmarks.fedalign_study paper-setup --root data

It takes that command's arguments, and needs a C++ compiler: the one that CXX names, or else c++.
The batches, the steps, the noise and the accounting are the library's. Each client also keeps its
aligned images, where the library maps every batch anew.
"""

import contextlib
import ctypes
import math
import sys
from unittest import mock

import numpy as np
import torch

from benchmarks.native import compiled_pass
from fastkl.cli import app
from fastkl.federated.client import Client
from fastkl.federated.modes import record_level
from fastkl.federated.trainer import Trainer
from fastkl.nn.tensors import flattened

_SHAPES = [(16, 3, 4, 4), (16,), (32, 16, 2, 2), (32,), (64, 32, 2, 2), (64,), (10, 1024), (10,)]
_SIZES = [math.prod(shape) for shape in _SHAPES]
_FLAGS = "-mprefer-vector-width=512", "-fopenmp-simd"
_load_batch = Client._load_batch


def gradient_sum(params, inputs, targets, dropout, clip=math.inf):
    """The sum of the images' clipped gradients, by parameter, and the sum of their losses."""
    if [p.shape for p in params] != _SHAPES or inputs.shape[1:] != (3, 32, 32) or inputs.is_cuda:
        raise ValueError("the C++ pass is for dropout-cnn on CIFAR-10 at its own size, on a CPU")
    held = [_channels_last(each) for each in (inputs.float(), targets, dropout, *params)]
    addresses = [ctypes.c_void_p(each.data_ptr()) for each in held]
    total = torch.zeros(sum(_SIZES))
    loss = compiled_pass("dropout_cnn_pass", *_FLAGS)(
        len(inputs), *addresses[:3], (ctypes.c_void_p * 8)(*addresses[3:]),
        ctypes.c_float(clip), ctypes.c_void_p(total.data_ptr()),
    )  # fmt: skip
    starts = np.cumsum([0, *_SIZES]).tolist()
    views = zip(held[3:], starts, strict=False)
    return [total.as_strided(p.shape, p.stride(), start) for p, start in views], loss


@contextlib.contextmanager
def fast_passes():
    with (
        mock.patch.object(Trainer, "gradients", _gradients),
        mock.patch.object(record_level, "clipped_sum", _clipped_sum),
        mock.patch.object(Client, "_load_batch", _kept_batch),
    ):
        yield


def _gradients(trainer, inputs, targets):
    count = len(inputs)
    found, loss = gradient_sum(trainer.params, inputs, targets, _dropout(count))
    found[0]._base.div_(count)
    return found, loss / count


def _clipped_sum(trainer, batch, clip, weights):
    assert weights is None
    found, _ = gradient_sum(trainer.params, *batch, _dropout(len(batch[0])), clip)
    return flattened(found, trainer.dtype)


def _dropout(count):
    """Each random integer gives 32 features a chance of a quarter to be dropped."""
    bits = torch.randint(1 << 32, (2, count * 32)).numpy().astype(np.uint32)
    kept = np.unpackbits((bits[0] | bits[1]).view(np.uint8))
    return torch.from_numpy(kept * np.float32(4 / 3))


def _kept_batch(client, indices):
    if type(client._method).__name__ == "FedRDN":  # Its map is drawn for each image.
        return _load_batch(client, indices)
    if vars(client).get("kept_for", ()) is not client._alignment:
        every = np.arange(len(client._data))
        pieces = [_load_batch(client, part) for part in np.array_split(every, len(every) // 64 + 1)]
        client.kept = [_channels_last(torch.cat(each)) for each in zip(*pieces, strict=True)]
        client.kept_for = client._alignment
    inputs, targets = client.kept
    indices = torch.from_numpy(indices)
    pixels = inputs.permute(0, 2, 3, 1).index_select(0, indices)
    return pixels.permute(0, 3, 1, 2), targets.index_select(0, indices)


def _channels_last(tensor):
    form = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
    return tensor.contiguous(memory_format=form)


if __name__ == "__main__":
    if any(each.startswith("--jobs") for each in sys.argv):
        sys.exit("other processes would take torch's pass: start one for each --row or --method")
    torch.set_num_threads(1)
    with fast_passes():
        app(["reproduce", "--device=cpu", *sys.argv[1:]])
