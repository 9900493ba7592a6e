"""Brings a channel to about [0, 1]: CT by one window, and anything else by its own values."""

import re

import numpy as np
from torch import Tensor

from fastkl import extras

WINDOW = -1000.0, 1000.0
"""From air to dense bone. It is fixed, so it tells nothing of anyone's images."""
_DICOM_MODALITIES = "MR", "PT", "NM", "US"
_PERCENTILES = 0.5, 99.5
_LEAST_AIR = 0.02
_LEAST_INSIDE = 0.01
_ENOUGH = 1 << 20
"""Voxels, to judge a volume by."""


def is_ct(modality: str) -> bool:
    """As are CT and ct_venous."""
    return "ct" in re.split("[^a-z]+", modality.casefold())


def shows_air(values: Tensor) -> bool:
    """NIfTI states no modality, but only Hounsfield units have a peak at −1000."""
    some = _some(values)
    air, above = (np.mean(abs(some - level) < 100) for level in (-1000, -600))
    return bool(air > _LEAST_AIR and air > 2 * above)


def scaled(
    values: Tensor, modality: str, stated: str, window: tuple[float, float] | None
) -> Tensor:
    """`modality` is the run's name for the channel, and `stated` is the file's own, if any."""
    scale = extras.monai().transforms.ScaleIntensityRange
    lowest, highest = map(float, values.aminmax())
    span = f"its values run from {lowest:g} to {highest:g}"
    if not is_ct(modality):
        stated = stated or ("CT" if shows_air(values) else modality)
        if stated == "CT" or (modality in _DICOM_MODALITIES and stated != modality):
            raise ValueError(
                f"it is {stated}, where the modality is {modality}. Leave it out, or if all such "
                f"volumes are {stated}, say so in modalities"
            )
        if lowest == highest:
            raise ValueError(f"its {modality} is blank: {span}")
        low, high = np.percentile(_some(values), _PERCENTILES)
        low, high = (low, high) if low < high else (lowest, highest)
        # Unclipped, since a small bright lesion is often what is sought.
        return scale(float(low), float(high), 0, 1)(values).as_tensor()
    if stated not in ("", "CT") or (not stated and lowest >= 0):
        raise ValueError(
            f"the modality is {modality}, but it is {stated or 'not in Hounsfield units'}: {span}"
        )
    assert window is not None
    some = _some(values)
    if np.mean((window[0] < some) & (some < window[1])) < _LEAST_INSIDE:
        raise ValueError(f"the window {window[0]:g} to {window[1]:g} leaves it blank: {span}")
    return scale(*window, 0, 1, clip=True)(values).as_tensor()


def _some(values: Tensor) -> np.ndarray:
    step = max(1, round((values.numel() / _ENOUGH) ** (1 / 3)))
    return values[::step, ::step, ::step].numpy()
