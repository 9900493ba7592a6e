"""Secure aggregation by pairwise masks, against a server that is honest but curious."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fastkl import extras

SCALE = 2.0**32
"""Vectors are rounded to multiples of its inverse, and summed modulo 2⁶⁴."""


class Masker:
    """One client's part in one sum. Its key is fresh, and masks a single vector."""

    def __init__(self) -> None:
        self._x25519 = extras.require("cryptography.hazmat.primitives.asymmetric.x25519")
        self._private_key = self._x25519.X25519PrivateKey.generate()
        self.public_key: bytes = self._private_key.public_key().public_bytes_raw()

    def mask(self, vector: Tensor, public_keys: Iterable[bytes]) -> Tensor:
        """The vector as int64 that looks uniform, until it is added to all the others'.

        Args:
            public_keys: those of all the clients in this sum, this one's included.
        """
        keys = [bytes(key) for key in public_keys]
        if self._private_key is None:
            raise RuntimeError("this Masker is used up: two uploads would reveal their difference")
        if self.public_key not in keys or len(set(keys)) != len(keys):
            raise ValueError("public_keys must hold each client's key once, this one's included")
        if len(keys) < 2:
            raise ValueError("secure aggregation needs at least two clients")
        masked = _fixed_point(vector, len(keys))
        for other in keys:
            if other != self.public_key:
                pad = self._pad(other, len(masked))
                (np.add if self.public_key < other else np.subtract)(masked, pad, out=masked)
        self._private_key = None
        return torch.from_numpy(masked)

    def _pad(self, other: bytes, length: int) -> np.ndarray:
        hashes = extras.require("cryptography.hazmat.primitives.hashes")
        hkdf = extras.require("cryptography.hazmat.primitives.kdf.hkdf")
        ciphers = extras.require("cryptography.hazmat.primitives.ciphers")
        secret = self._private_key.exchange(self._x25519.X25519PublicKey.from_public_bytes(other))
        pair = b"".join(sorted([self.public_key, other]))
        key = hkdf.HKDF(hashes.SHA256(), 32, None, b"fastkl pairwise mask" + pair).derive(secret)
        stream = ciphers.Cipher(ciphers.algorithms.ChaCha20(key, bytes(16)), None).encryptor()
        return np.frombuffer(stream.update(bytes(8 * length)), "<i8")


def unmask(uploads: Iterable[Tensor], clients: int) -> Tensor:
    """The float64 sum of all `clients` masked vectors, of which one is held at a time."""
    total, count = None, 0
    for upload in uploads:
        if upload.dtype != torch.int64 or (total is not None and upload.shape != total.shape):
            raise ValueError(f"upload {count} is not a masked vector of the others' length")
        total = upload.clone() if total is None else total.add_(upload)
        count += 1
    if total is None or count != clients:
        raise ValueError(
            f"{count} uploads came from {clients} clients, so the masks don't cancel: "
            "start again with fresh Maskers"
        )
    return total.double() / SCALE


def _fixed_point(vector: Tensor, clients: int) -> np.ndarray:
    if vector.dim() != 1:
        raise ValueError(f"only a vector can be masked, not the shape {list(vector.shape)}")
    values, limit = vector.detach().to("cpu", torch.float64), 2.0**63 / SCALE / clients
    if not (values.abs() < limit).all():
        raise ValueError(f"with {clients} clients, values must be finite and within ±{limit:.4g}")
    return (values * SCALE).round_().long().numpy()
