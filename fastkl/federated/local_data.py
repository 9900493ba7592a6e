"""A client's data set, as the units that are counted, drawn and protected: samples, or patients."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from fastkl.federated.alignment.inputs import OneByOne
from fastkl.federated.protection import Protection
from fastkl.federated.trainer import fetch


class LocalData:
    """Its length is the client's size, which at patient level counts patients."""

    def __init__(self, client: int, dataset: Any, privacy: Protection | None) -> None:
        if callable(dataset) and not hasattr(dataset, "__getitem__"):
            dataset = dataset()
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise TypeError(
                f"client {client}'s data is a {type(dataset).__name__}, not a Dataset with a "
                "length. Batches are drawn here, since the accountant covers no other sampler"
            )
        unit = None if privacy is None else privacy.unit
        self.patients = _by_patient(client, dataset) if unit == "patient" else None
        """The indices of each patient's samples, if patients are the units."""
        if unit == "record":
            _warn_of_patients(client, dataset)
        alone: Any = OneByOne if unit in ("record", "patient") else lambda each: each
        self.dataset: Any = alone(dataset)
        self._measured = alone(getattr(dataset, "for_statistics", dataset))

    def __len__(self) -> int:
        return len(self.dataset if self.patients is None else self.patients)

    def samples_of(self, units: np.ndarray) -> np.ndarray:
        if self.patients is None or not len(units):
            return units
        return np.concatenate([self.patients[unit] for unit in units])

    def subset(self, units: np.ndarray) -> Subset:
        """What a method's statistics see."""
        return Subset(self._measured, self.samples_of(units).tolist())

    def groups_of(self, units: np.ndarray) -> list[np.ndarray] | None:
        """Where each patient's samples are in `subset(units)`."""
        if self.patients is None:
            return None
        ends = np.cumsum([len(self.patients[unit]) for unit in units])
        return np.split(np.arange(ends[-1]), ends[:-1])

    def fetch(self, samples: Iterable[int], device: torch.device) -> tuple[Any, Any]:
        return fetch(self.dataset, [int(sample) for sample in samples], device)


def _warn_of_patients(client: int, dataset: Any) -> None:
    """On the site's own console, since how many records a patient has is private."""
    with contextlib.suppress(TypeError, ValueError):  # Record level needs no ids.
        ids = Counter(_patient_ids(client, dataset))
        if several := [n for patient, n in ids.items() if n > 1 and patient not in (None, "")]:
            warnings.warn(
                f"{len(several)} of client {client}'s patients have several records, up to "
                f"{max(several)}, and so an ε about that many times the stated one. To protect "
                'them, the unit of privacy must be "patient"',
                stacklevel=2,
            )


def _by_patient(client: int, dataset: Any) -> list[np.ndarray]:
    groups: dict[Any, list[int]] = {}
    for index, patient in enumerate(_patient_ids(client, dataset)):
        if isinstance(patient, float) and patient.is_integer():
            patient = int(patient)
        if not isinstance(patient, str | int) or not str(patient).strip():
            raise ValueError(
                f"sample {index} of client {client} has no patient id, as a string or a whole "
                'number, and unit="patient" needs one for each'
            )
        # A column of mixed types must not split one patient in two.
        groups.setdefault(str(patient).strip(), []).append(index)
    return [np.array(group) for group in groups.values()]


def _patient_ids(client: int, dataset: Any) -> list[Any]:
    if not len(dataset):
        return []
    # By `vars`, since a Subset's subclass may forward the whole data set's attributes.
    if isinstance(dataset, Subset) and "patients" not in vars(dataset):
        every = _patient_ids(client, dataset.dataset)
        return [every[index] for index in dataset.indices]
    ids = getattr(dataset, "patients", None)
    if ids is None and isinstance(dataset, ConcatDataset):
        return [each for part in dataset.datasets for each in _patient_ids(client, part)]
    if ids is None or isinstance(ids, str) or not hasattr(ids, "__len__"):
        raise TypeError(
            f'unit="patient" needs client {client}\'s data set to have the attribute `patients`, '
            "with an id for each sample"
        )
    if len(ids) != len(dataset):
        raise ValueError(f"client {client} has {len(dataset)} samples, but {len(ids)} patient ids")
    return [each.item() if hasattr(each, "item") else each for each in ids]
