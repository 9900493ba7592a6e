"""Fits a monotone spline that gives each channel a skewness and a kurtosis."""

import math

import numpy as np
import torch
from torch import Tensor

from fastkl import extras

SEGMENTS = 8
_STEEPEST = math.log(4)
_SMOOTHING = 0.01
_MOST_APART = 16
"""More channels than this are fitted together. One by one, hundreds take minutes."""
_AT_ONCE, _ITERATIONS = 128, 30


def fit_channels(
    positions: Tensor, masses: Tensor, skewness: Tensor, kurtosis: Tensor | None
) -> Tensor:
    """`fit_slopes` for each row, as [channels, segments]."""
    slopes = torch.empty(len(positions), SEGMENTS, dtype=torch.float64)
    if len(positions) <= _MOST_APART:
        for row, (places, shares) in enumerate(zip(positions, masses, strict=True)):
            fourth = None if kurtosis is None else float(kurtosis[row])
            found = fit_slopes(places.numpy(), shares.numpy(), float(skewness[row]), fourth)
            slopes[row] = torch.from_numpy(found)
        return slopes
    targets = torch.stack([skewness] if kurtosis is None else [skewness, kurtosis], 1)
    for rows in torch.arange(len(positions)).split(_AT_ONCE):
        slopes[rows] = _fit_together(positions[rows].double(), masses[rows].double(), targets[rows])
    return slopes


def fit_slopes(
    positions: np.ndarray, masses: np.ndarray, skewness: float, kurtosis: float | None
) -> np.ndarray:
    """Each segment's slope. Positions count segments; the outer two go on without end."""
    covered = positions[:, None] - np.arange(SEGMENTS)
    covered[:, 1:] = covered[:, 1:].clip(min=0)
    covered[:, :-1] = covered[:, :-1].clip(max=1)
    covered -= masses @ covered

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        mapped = covered @ np.exp(logarithms)
        mapped /= math.sqrt(masses @ mapped**2)
        misses = [masses @ mapped**3 - skewness]
        if kurtosis is not None:
            misses.append(0.5 * (masses @ mapped**4 - kurtosis))
        return np.concatenate([misses, _SMOOTHING * logarithms, _SMOOTHING * np.diff(logarithms)])

    solve = extras.require("scipy.optimize").least_squares
    return np.exp(solve(residuals, np.zeros(SEGMENTS), bounds=(-_STEEPEST, _STEEPEST)).x)


def _fit_together(positions: Tensor, masses: Tensor, targets: Tensor) -> Tensor:
    """Minimises the same residuals, by Levenberg–Marquardt steps that stay within the bounds."""
    masses, kept = masses.topk(int((masses > 0).sum(1).max()))
    covered = positions.gather(1, kept)[..., None] - torch.arange(SEGMENTS)
    covered[..., 1:].clamp_(min=0)
    covered[..., :-1].clamp_(max=1)
    covered -= masses[:, None] @ covered
    identity = torch.eye(SEGMENTS, dtype=torch.float64)
    penalty = _SMOOTHING * torch.cat([identity, identity.diff(dim=0)])
    orders = torch.tensor([3.0, 4.0])[: targets.shape[1], None]
    weights = torch.tensor([1.0, 0.5])[: targets.shape[1], None]

    def linearised(logarithms: Tensor) -> tuple[Tensor, Tensor]:
        slopes = logarithms.exp()
        mapped = (covered @ slopes[..., None])[..., 0]
        first = masses * mapped
        # The parts of each central moment, from the second on, that are due to each segment.
        parts = torch.stack([first, first * mapped, first * mapped.square()], 1) @ covered
        parts = parts * slopes[:, None]
        variance, higher = parts[:, :1].sum(2, keepdim=True), parts[:, 1 : 1 + len(orders)]
        higher = higher / variance ** (orders / 2)
        moments = higher.sum(2, keepdim=True)
        jacobian = weights * orders * (higher - moments * parts[:, :1] / variance)
        misses = weights * (moments - targets[..., None])
        return (
            torch.cat([misses, penalty @ logarithms[..., None]], 1),
            torch.cat([jacobian, penalty.expand(len(slopes), -1, -1)], 1),
        )

    logarithms = masses.new_zeros(len(masses), SEGMENTS)
    damping = masses.new_full((len(masses), 1, 1), 0.1)
    residuals, jacobian = linearised(logarithms)
    for _ in range(_ITERATIONS):
        gradient = (jacobian.mT @ residuals)[..., 0]
        free = (logarithms.abs() < _STEEPEST) | (gradient * logarithms > 0)
        moving = jacobian * free[:, None]
        step = torch.linalg.solve(moving.mT @ moving + damping * identity, gradient * free)
        tried = (logarithms - step).clamp(-_STEEPEST, _STEEPEST)
        new_residuals, new_jacobian = linearised(tried)
        better = (new_residuals.square() - residuals.square()).sum(1, keepdim=True) < 0
        logarithms = torch.where(better[:, 0], tried, logarithms)
        residuals = torch.where(better, new_residuals, residuals)
        jacobian = torch.where(better, new_jacobian, jacobian)
        damping = torch.where(better, damping / 4, damping * 4)
    return logarithms.exp()
