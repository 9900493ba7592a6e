"""Fits a monotone spline that gives one channel a skewness and a kurtosis."""

import math

import numpy as np

from fastkl import extras

SEGMENTS = 8
_STEEPEST = math.log(4)
_SMOOTHING = 0.01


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
