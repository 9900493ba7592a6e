"""Clipping, Gaussian noise and weighted sums of update vectors, fused or apart."""

import hashlib
import math
import secrets
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl import checks, flat, ops
from fastkl.checks import abridged

Updates = Tensor | Iterable[Tensor]


def noisy_aggregate(
    updates: Updates,
    weights: Tensor | Iterable[float],
    *,
    clip: float,
    noise_std: float,
    seed: int | None = None,
    per_client: bool = False,
    hardened: bool = False,
    backend: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """Σ wₖ·clip(uₖ) + N(0, noise_std²). Its sensitivity to one update is max(wₖ)·clip.

    An update that is not finite counts as zero, with a warning.

    Args:
        updates: a [K, d] tensor, a list of vectors, or an iterator, of which one vector is held
            at a time. The result is float32, or float64 if they are.
        seed: makes the noise repeatable, and so not private.
        per_client: gives Σ wₖ·(clip(uₖ) + N(0, noise_std²)) instead.
        hardened: draws slower noise that resists attacks on floating point. float64 always does.
        backend: "auto", "reference", "cpu" or "cuda".
        out: takes the result, which saves a loop the cost of fresh memory. After an error it may
            hold a part of the sum, without noise.
    """
    noise = _noise(checks.positive("noise_std", noise_std), seed, hardened)
    bound = checks.positive("clip", clip)
    return _aggregate(updates, weights, bound, noise, backend, per_client, out)


def weighted_sum(
    updates: Updates,
    weights: Tensor | Iterable[float],
    *,
    clip: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`noisy_aggregate` without the noise, and without the clipping unless `clip` is given."""
    bound = math.inf if clip is None else checks.positive("clip", clip)
    return _aggregate(updates, weights, bound, ops.Noise(), backend)


def clip(update: Tensor, bound: float, *, backend: str = "auto") -> Tensor:
    """A copy of the vector whose norm is at most `bound`."""
    return weighted_sum([update], [1.0], clip=checks.positive("bound", bound), backend=backend)


def add_noise(
    vector: Tensor,
    noise_std: float,
    *,
    seed: int | None = None,
    hardened: bool = False,
    backend: str = "auto",
) -> Tensor:
    """A copy of the vector, plus N(0, noise_std²)."""
    noise = _noise(checks.positive("noise_std", noise_std), seed, hardened)
    return _aggregate([vector], [1.0], math.inf, noise, backend)


def _noise(deviation: float, seed: int | None, hardened: bool) -> ops.Noise:
    if seed is None:
        key = secrets.token_bytes(32)
    else:
        key = hashlib.sha256(str(checks.integer("seed", seed, 0)).encode()).digest()
    return ops.Noise(struct.unpack("<8I", key), 0, [deviation], hardened)


def _aggregate(
    updates: Updates,
    weights: Any,
    bound: float,
    noise: ops.Noise,
    backend: str,
    per_client: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    shares = _checked_weights(weights)
    total, done, finite = None, 0, []
    for vectors in _batches(updates, len(shares)):
        if out is not None:
            _check_out(out, vectors)
        if total is None:
            total = _vector_like(vectors[0]) if out is None else out
            kernels = ops.select_aggregator(backend, total.device)
            # float32 draws would leave a float64 sum's low bits bare.
            noise = noise._replace(hardened=noise.hardened or total.dtype == torch.float64)
        own = shares[done : done + len(vectors)]
        norms = kernels.norms(vectors)
        finite.append(norms.isfinite())
        scales = _scales(norms, own, bound, total.dtype)
        if per_client:
            deviations = [share * noise.deviations[0] for share in own]
        else:
            deviations = list(noise.deviations) if done + len(own) == len(shares) else []
        streams = noise._replace(first_stream=done if per_client else 0, deviations=deviations)
        kernels.weighted_sum(total, done > 0, vectors, scales, streams)
        done += len(vectors)
    assert total is not None
    torch.autograd.graph.increment_version(total)
    if bad := (~torch.cat(finite)).nonzero().flatten().tolist():
        message = f"updates {abridged(bad)} are not finite, and count as zero"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return total


def _vector_like(vector: Tensor) -> Tensor:
    # NumPy asks for huge pages. With torch's memory, page faults cost as much as the sum.
    return flat.zeros(vector.numel(), vector.dtype, vector.device).view(vector.shape)


def _check_out(out: Tensor, vectors: Sequence[Tensor]) -> None:
    like = vectors[0]
    fits = (out.shape, out.dtype, out.device) == (like.shape, like.dtype, like.device)
    if not fits or not out.is_contiguous() or out.requires_grad or out.is_neg():
        raise ValueError(f"out must be a plain {like.dtype} vector like the updates")
    if any(abs(vector.data_ptr() - out.data_ptr()) < out.nbytes for vector in vectors):
        raise ValueError("out shares memory with an update")


def _scales(norms: Tensor, weights: Sequence[float], bound: float, dtype: torch.dtype) -> Tensor:
    """A clipped scale is shaved by what rounding in the norm, and to `dtype`, could add."""
    limits, shares = torch.finfo(dtype), norms.new_tensor(weights)
    clipped = shares * (bound / norms) * (1 - 4 * limits.eps - 1e-12) - limits.tiny * limits.eps
    scales = torch.where(norms > bound, clipped.clamp_(min=0), shares)
    return scales.masked_fill_(~norms.isfinite(), 0)


def _checked_weights(weights: Any) -> list[float]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(values, Iterable):
        raise TypeError(f"weights must hold a number for each update, not be {weights!r}")
    shares = [float(weight) for weight in values]
    if not shares:
        raise ValueError("there are no weights, so there is nothing to sum")
    for index, share in enumerate(shares):
        if not 0 <= share < math.inf:
            raise ValueError(f"weight {index} must be finite and not negative, but is {share}")
    return shares


def _batches(updates: Updates, expected: int) -> Iterator[list[Tensor]]:
    """All the vectors at once if they can be read where they lie, and otherwise one at a time."""
    if isinstance(updates, Tensor):
        if updates.dim() != 2:
            raise ValueError(f"updates must have the shape [K, d], not {list(updates.shape)}")
        updates = updates.unbind()
    vectors = _checked(updates, expected)
    if isinstance(updates, Sequence):
        listed = list(vectors)
        if all(vector.itemsize >= 4 and vector.is_contiguous() for vector in listed):
            yield [vector.resolve_neg() for vector in listed]
            return
        vectors = iter(listed)
    for vector in vectors:
        yield [
            vector.to(torch.promote_types(vector.dtype, torch.float32)).contiguous().resolve_neg()
        ]


def _checked(updates: Iterable[Any], expected: int) -> Iterator[Tensor]:
    count, first = 0, None
    for update in updates:
        if not isinstance(update, Tensor):
            raise TypeError(f"update {count} is a {type(update).__name__}, not a tensor")
        if update.dim() != 1 or update.layout != torch.strided or update.dtype not in ops.DTYPES:
            raise ValueError(
                f"update {count} must be a dense floating-point vector, but is "
                f"{list(update.shape)}, {update.dtype}, {update.layout}"
            )
        form = f"{len(update)} elements of {update.dtype} on {update.device}"
        first = first or form
        if form != first:
            raise ValueError(f"update {count} has {form}, but update 0 has {first}")
        if count == expected:
            raise ValueError(f"there are more updates than the {expected} weights")
        count += 1
        yield update.detach()
    if count < expected:
        raise ValueError(f"there are {count} updates but {expected} weights")
