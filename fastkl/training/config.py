"""One run's settings, from a TOML file or flags."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from fastkl import checks
from fastkl.data.columns import Columns
from fastkl.data.loading import LAYOUTS, SOURCES
from fastkl.training import methods, networks, server_optimizers
from fastkl.training.transforms import EXAMPLE

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]

EXECUTION_SETTINGS = "root", "device", "compile", "stream", "workers"
"""These may change when a run is resumed. Its fingerprint shows whether the data is the same."""

PARTITION_SETTINGS = "clients", "alpha", "imbalance", "equal_sizes", "whole_patients"
"""How one data set is shared out among simulated clients."""

VOLUME_SETTINGS = "spacing", "patch", "modalities"
_FLAT_SETTINGS = (
    *("size", "channels", "augment", "transforms", "stream", "workers"),
    *("noise", "site_noise", "site_shift", "jpeg_clients"),
)
_VOLUME_LR = 0.01
"""At RelayAdam's usual rate, unet3d is far from converged after ten epochs."""
_PATCHES_PER_STEP = 2
"""On a CPU, torch convolves a batch of one several times as slowly."""

EARLIER_DEFAULTS = {
    "message_bits": 32,
    "secure": False,
    "class_weights": None,
    "sampling_rate": 0.1,
    "label_aware": False,
    "max_grad_norm": None,
}
"""What real sites and private runs had up to release 0.2.0. A run that began then keeps them."""
_EPSILON = 3.0
_POOLED_NORM, _OWN_NORM = 1.0, 30.0
"""Adam ignores the pooled gradient's scale. Clipping each site's usual gradients would bias it."""

_NAMES = {
    "data": SOURCES,
    "method": methods.NAMES,
    "graph": tuple(methods.GRAPHS),
    "align": tuple(methods.ORDERS),
    "privacy": ("none", "record", "patient", "client", "paper"),
    "device": ("auto", "cpu", "cuda"),
    "mixing": ("graph", "size"),
    "geometry": ("expectation", "natural"),
}
_MASKED = "RelayAdam", *methods.FEDERATED
_KL = "KLAdam", "KLAdam-natural"
_ONLY_FOR = {
    **dict.fromkeys(
        ("epochs", "augment", "warmup", "compile", "workers"), tuple(methods.SERVERLESS)
    ),
    **dict.fromkeys(("graph", "gossip_every"), tuple(methods.DECENTRALIZED)),
    **dict.fromkeys(("rounds", "privacy", "server_optimizer"), methods.FEDERATED),
    "secure": _MASKED,
    **dict.fromkeys(("local_epochs", "participation", "delay"), methods.LOCAL_STEPS),
    "sampling_rate": ("FedSGD",),
    "message_bits": ("RelayAdam",),
    "max_grad_norm": tuple(methods.SERVERLESS),
    "transforms": tuple(name for name in methods.NAMES if name not in methods.ALIGNING),
    "precision_every": (*_KL, "CorrectedAdam"),
    **dict.fromkeys(("prior_precision", "mixing"), _KL),
    "geometry": ("KLAdam",),
    "mu": ("FedProx",),
    **dict.fromkeys(("align", "rho", "label_aware", "paper_rho", "resplit"), ("FedAlign",)),
}


class Config(pydantic.BaseModel):
    """A run's settings. A new one goes last, with a default that keeps the old behaviour."""

    model_config = pydantic.ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False
    )

    data: str = Field(description=f"A data set, or root's layout: {', '.join(SOURCES)}.")
    root: str = Field("data", description="Where the data is, or will be put.")
    size: Count | None = Field(None, le=4096, description="The side that images are resized to.")
    samples: Count | None = Field(None, description="Use only this many images of each split.")
    validation: bool = Field(False, description="Score on a fifth of the training images instead.")
    clients: Count | None = Field(
        None, le=10_000, description="8, or 10 with a server, by default."
    )
    alpha: Positive = Field(0.1, description="Dirichlet label skew: smaller is more skewed.")
    imbalance: Positive = Field(1.0, description="Client 0's size over the others' mean.")
    noise: float = Field(0.0, ge=0, description="The variance of noise on pixels in [0, 1].")
    site_shift: float = Field(0.0, ge=0, le=2, description="How much gamma and contrast differ.")
    jpeg_clients: int = Field(0, ge=0, description="How many clients' images are JPEG-degraded.")
    jpeg_quality: Count = Field(10, le=100, description="Of those images.")

    model: str | None = Field(
        None,
        description=f"{', '.join(networks.BUILT_IN)}, a pretrained timm:NAME, or your own as "
        "module:function.",
    )
    method: str = Field("RelayAdam", description=f"{', '.join(methods.NAMES)}.")
    batch_size: Count | None = Field(
        None,
        description="Per client: 32, or 10 with a server. FedSGD: 64 at a time. Volumes: 2.",
    )
    lr: Positive | None = Field(None, description="By default the method's usual one.")
    weight_decay: float = Field(0.0, ge=0, description="As the method applies it.")

    epochs: Count = Field(10, description="Passes over the data, without a server.")
    graph: str = Field("ring", description=f"{', '.join(methods.GRAPHS)}.")
    gossip_every: Count = Field(1, description="Steps to a round of gossip.")

    rounds: Count = Field(20, description="With a server.")
    local_epochs: Count = Field(1, description="In a round.")
    participation: Positive = Field(1.0, le=1, description="The share of clients in a round.")
    delay: float = Field(0.0, ge=0, le=1, description="The most of its steps that a client misses.")
    mu: float = Field(0.01, ge=0, description="FedProx's μ.")
    align: str = Field("four", description=f"FedAlign's moments: {', '.join(methods.ORDERS)}.")
    rho: Positive | None = Field(None, lt=1, description="FedAlign's share for statistics alone.")
    privacy: str = Field(
        "none", description="The unit: record, patient or client. paper is eq. 44."
    )
    epsilon: Positive | None = Field(None, description="For the run, or under paper per release.")
    delta: Positive = Field(1e-5, lt=1, description="Privacy's δ.")
    clip: Positive = Field(1.0, description="The bound on a gradient's or an update's norm.")
    secure: bool = Field(False, description="Mask what is summed. Real sites do by default.")

    device: str = Field("auto", description="auto, cpu or cuda.")
    mixed_precision: bool = Field(True, description="bfloat16, on a GPU that has it.")
    evaluations: Count = Field(10, description="How often to score and to save a checkpoint.")
    seed: int = Field(0, ge=0, lt=2**32, description="Of the partition, weights and batches.")

    augment: bool = Field(False, description="Random crops and left-right flips, without a server.")
    warmup: float = Field(
        0.0,
        ge=0,
        lt=1,
        description=f"The share of steps in which lr rises: {methods.FINE_TUNING_WARMUP} for timm.",
    )
    compile: bool = Field(False, description="Use torch.compile, without a server.")
    message_bits: int = Field(
        32, description="RelayAdam's bits for each number: 32, 8 or 4. Real sites default to 8."
    )
    max_grad_norm: Positive | None = Field(
        None,
        description="The bound on RelayAdam's pooled gradient, or on each client's own in gossip. "
        f"Real sites default to {_POOLED_NORM:g} and {_OWN_NORM:g}.",
    )

    weights: str | None = Field(
        None, description="Start from a finished run's folder, or from a file of weights."
    )
    head_only: bool = Field(False, description="Train only a timm model's new layers.")
    transforms: str | None = Field(None, description=f"torchvision's v2, as in {EXAMPLE!r}.")
    class_weights: Literal["auto", "balanced", "equal"] | list[Positive] | None = Field(
        None,
        description="equal, balanced, or a number for each class, with commas. auto balances all "
        "but masks, and is the default under record or patient privacy.",
    )
    pooled: bool = Field(False, description="A baseline: one client has all the training images.")
    only_site: str | None = Field(None, description="A baseline: this site trains alone.")
    classes: list[str] | None = Field(
        None,
        min_length=2,
        description="Their names in order, with commas. Masks' background first.",
    )
    channels: int | None = Field(None, description="1 or 3. By default 1 if every image is grey.")
    window: list[float] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="LOW,HIGH: the values of CT and other deep images that become black and white.",
    )
    mask_values: list[int | str] | None = Field(
        None, description="The value or #colour of each class in a mask, with commas."
    )
    ignore: int | str | None = Field(None, description="The value or #colour of unlabelled pixels.")
    stream: bool | None = Field(
        None, description="Read images as they are needed. By default, if they are many."
    )
    workers: int | None = Field(
        None, ge=0, le=256, description="Processes that read and transform images."
    )

    site_noise: float = Field(
        0.0, ge=0, description="The last client's noise, as a deviation. It rises evenly from 0."
    )
    label_aware: bool = Field(
        False,
        description="FedAlign allows for sites' mixes of classes, as it does by default.",
    )
    paper_rho: Positive = Field(
        1.0, le=1, description="The share of FedAlign's statistics set used."
    )
    resplit: bool = Field(False, description="FedAlign draws that set anew in every round.")
    sampling_rate: Positive = Field(
        0.1,
        le=1,
        description="FedSGD's share of the data in a round: 0.5 under record or patient privacy.",
    )
    server_optimizer: str | None = Field(
        None, max_length=1000, description=f"One of torch's, as in {server_optimizers.EXAMPLE!r}."
    )
    whole_patients: bool = Field(
        False, description="Give each patient to one simulated client, as patient privacy does."
    )
    precision_every: Count | None = Field(
        None, description="Rounds to a message with the precision: 32, or 8 for CorrectedAdam."
    )
    prior_precision: Positive | None = Field(None, description="KLAdam's prior. By default flat.")
    mixing: str = Field(
        "graph", description="KLAdam's weights: graph, or size to favour the large."
    )
    geometry: str = Field("expectation", description="KLAdam's barycenter: expectation or natural.")
    labels: list[str] | None = Field(
        None, min_length=1, description="Several findings an image: their names, with commas."
    )
    columns: dict[str, str] | None = Field(
        None, description='The table\'s own headers, as in "file=Path,patient=MRN".'
    )
    select: bool = Field(
        False,
        description="Choose the checkpoint and the thresholds on a validation split: the data's "
        "own, which turns this on, or a fifth of train.",
    )
    equal_sizes: bool = Field(False, description="Give the clients one size, but for imbalance.")
    spacing: Annotated[list[Positive], Field(min_length=3, max_length=3)] | None = Field(
        None,
        description="X,Y,Z: the millimetres that volumes are resampled to. By default the median.",
    )
    patch: Annotated[list[Count], Field(min_length=3, max_length=3)] | None = Field(
        None, description="X,Y,Z: the voxels of a volume that a step trains on."
    )
    modalities: list[str] | None = Field(
        None,
        min_length=1,
        description="A name for each channel of a volume, such as CT or T1,FLAIR.",
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _warms_up_to_fine_tune(cls, settings: dict[str, Any]) -> dict[str, Any]:
        server = settings.get("method") in methods.FEDERATED
        if server or not networks.is_pretrained(settings.get("model")):
            return settings
        return {"warmup": methods.FINE_TUNING_WARMUP, **settings}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _keeps_protected_patients_whole(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """It is a setting, so that the baselines of such a run get its partition."""
        data = settings.get("data", cls.model_fields["data"].default)
        shared_out = settings.get("privacy") == "patient" and data != "sites"
        return {**settings, "whole_patients": True} if shared_out else settings

    @pydantic.model_validator(mode="before")
    @classmethod
    def _aligns_by_class(cls, settings: dict[str, Any]) -> dict[str, Any]:
        aligns = settings.get("method") == "FedAlign"
        return {"label_aware": True, **settings} if aligns else settings

    @pydantic.field_validator("server_optimizer")
    @classmethod
    def _is_an_optimizer(cls, value: str | None) -> str | None:
        if value is not None:
            server_optimizers.parse(value)
        return value

    @pydantic.field_validator("transforms", mode="before")
    @classmethod
    def _is_one_text(cls, value: Any) -> Any:
        return ", ".join(map(str, value)) or None if isinstance(value, list) else value

    @pydantic.field_validator("classes", "labels", "modalities", mode="before")
    @classmethod
    def _is_names(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [name.strip() for name in value.split(",")]
        return [str(v) if type(v) is int else v for v in value] if type(value) is list else value

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _is_headers(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        pairs = [each.partition("=") for each in re.split(r",(?=\s*\w+\s*=)", value)]
        if not all(sign for _, sign, _ in pairs):
            raise ValueError(f'{value!r} is not like "file=Path,patient=MRN"')
        return {role.strip(): header.strip() for role, _, header in pairs}

    @pydantic.field_validator("mask_values", "ignore", "patch", mode="before")
    @classmethod
    def _is_mask_values(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        values = [int(v) if v.strip().isdecimal() else v.strip() for v in value.split(",")]
        return values[0] if info.field_name == "ignore" and len(values) == 1 else values

    @pydantic.field_validator("channels")
    @classmethod
    def _is_grey_or_rgb(cls, value: int | None) -> int | None:
        return value if value is None else checks.choice("it", value, (1, 3))

    @pydantic.field_validator("class_weights", "window", "spacing", mode="before")
    @classmethod
    def _is_numbers(cls, value: Any) -> Any:
        if not isinstance(value, str) or value in ("auto", "balanced", "equal"):
            return value
        try:
            return [float(each) for each in value.split(",")]
        except ValueError:
            raise ValueError(f"{value!r} is not numbers with commas between them") from None

    @pydantic.field_validator("message_bits")
    @classmethod
    def _is_a_width(cls, value: int) -> int:
        return checks.choice("it", value, (32, 8, 4))

    @pydantic.field_validator(*_NAMES)
    @classmethod
    def _is_known(cls, value: str, info: pydantic.ValidationInfo) -> str:
        return known(value, _NAMES[str(info.field_name)])

    @pydantic.field_validator("model")
    @classmethod
    def _is_a_model(cls, value: str | None) -> str | None:
        return value if value is None or ":" in value else known(value, networks.BUILT_IN)

    @pydantic.model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        changed = self.changed()
        for name, users in _ONLY_FOR.items():
            if name in changed and self.method not in users:
                raise ValueError(f"{name} is for {', '.join(users)}, and not for {self.method}")
        if self.privacy == "none" and (idle := {"epsilon", "delta", "clip"} & set(changed)):
            raise ValueError(f"{min(idle)} does nothing unless privacy names a unit, or is paper")
        if self.privacy != "none" and self.epsilon is None:
            raise ValueError(f"privacy = {self.privacy!r} needs epsilon")
        if self.data == "sites" and (idle := set(PARTITION_SETTINGS) & set(changed)):
            raise ValueError(f"{min(idle)} does nothing with real sites, which are the clients")
        if self.resplit and self.rho is None and self.paper_rho == 1:
            raise ValueError("resplit does nothing without rho or paper_rho")
        if self.resplit and self.privacy not in ("none", "paper"):
            raise ValueError(f"privacy = {self.privacy!r} pays for the statistics once: no resplit")
        if self.head_only and not networks.is_pretrained(self.model):
            raise ValueError("head_only is for a pretrained model, named as timm:NAME")
        if self.balances and self.privacy in ("client", "paper"):
            raise ValueError("balanced class_weights reveal the labels' counts: give numbers")
        if self.select and self.privacy != "none":
            raise ValueError("select is not for private runs: no ε would cover what it chooses")
        if self.table.labels and self.classes:
            raise ValueError("labels names the findings, so leave classes out")
        if self.pooled and self.only_site is not None:
            raise ValueError("pooled and only_site are two different runs")
        if self.is_baseline and (self.method in methods.ALIGNING or self.privacy != "none"):
            raise ValueError("a baseline has one client, and so no alignment and no privacy")
        return self

    @pydantic.model_validator(mode="after")
    def _gives_the_server_one_lr(self) -> Self:
        if self.server_optimizer is None:
            return self
        has_lr = "lr" in server_optimizers.parse(self.server_optimizer).keywords
        if self.method == "FedSGD" and has_lr and self.lr is not None:
            raise ValueError("FedSGD has one learning rate: give it as lr or in server_optimizer")
        if self.method != "FedSGD" and not has_lr:
            raise ValueError(
                "lr is the clients', so server_optimizer needs its own, as in "
                f"{server_optimizers.EXAMPLE!r}"
            )
        return self

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        return self.model_dump(exclude_defaults=True)

    @property
    def federated(self) -> bool:
        return self.method in methods.FEDERATED

    @property
    def starts_trained(self) -> bool:
        return self.weights is not None or networks.is_pretrained(self.model)

    @property
    def table(self) -> Columns:
        return Columns.of(self.labels, self.columns)

    @property
    def is_baseline(self) -> bool:
        return self.pooled or self.only_site is not None

    @property
    def balances(self) -> bool:
        """Whether the classes' weights follow their shares, unless the targets are masks."""
        return self.class_weights in ("auto", "balanced")

    @property
    def clips_samples(self) -> bool:
        """Whether privacy bounds each sample's gradient, or each patient's."""
        return self.privacy in ("record", "patient")

    @property
    def corrupts(self) -> bool:
        """Whether the images are changed, to make the clients differ or the task harder."""
        return bool(self.noise or self.site_noise or self.site_shift or self.jpeg_clients)

    def learning_rate(self, has_masks: bool) -> float:
        """`lr`, or else the default for this method and model."""
        usual, fine_tuning = methods.SERVER_LR, methods.SERVER_FINE_TUNING_LR
        if not self.federated:
            _, usual, fine_tuning = methods.SERVERLESS[self.method]
        if self.method == "FedSGD":
            usual, fine_tuning = (lr * methods.NO_MOMENTUM_FACTOR for lr in (usual, fine_tuning))
        if self.head_only and not has_masks:
            fine_tuning *= methods.HEAD_ONLY_FACTOR
            if self.method == "FedSGD" and self.clips_samples and self.balances:
                fine_tuning *= methods.CLIPPED_HEAD_FACTOR
        return self.lr or (fine_tuning if networks.is_pretrained(self.model) else usual)

    @property
    def client_count(self) -> int:
        return self.clients or (10 if self.federated else 8)

    @property
    def batch(self) -> int:
        usual = 64 if self.method == "FedSGD" else 10 if self.federated else 32
        return self.batch_size or usual

    def suited_to(self, volumes: bool) -> Self:
        """With the defaults for volumes, or for flat images. A folder of sites may hold either."""
        if idle := set(_FLAT_SETTINGS if volumes else VOLUME_SETTINGS) & set(self.changed()):
            raise ValueError(f"{min(idle)} is {'not' if volumes else 'only'} for volumes")
        if not volumes:
            return self
        own = self.model is not None and networks.is_users(self.model)
        if not own and self.model not in (None, "unet3d"):
            raise ValueError(f"{self.model} is for flat images. Use unet3d, or a model of your own")
        lr = self.lr or (_VOLUME_LR if self.method == "RelayAdam" and not own else None)
        return self.model_copy(
            update={"batch_size": self.batch_size or _PATCHES_PER_STEP, "lr": lr}
        )

    @property
    def passes_per_round(self) -> float:
        """Over the training data, with a server."""
        one_step = self.method == "FedSGD"
        return self.sampling_rate if one_step else self.local_epochs * self.participation

    @property
    def folder_name(self) -> str:
        """The same for one run wherever it executes, and wherever a named data set is kept."""
        ignored = set(EXECUTION_SETTINGS) - ({"root"} if self.data in LAYOUTS else set())
        changed = self.changed() | {"method": self.method}
        if self.method == methods.FORMAT_1_DEFAULT:
            del changed["method"]  # So that its folders keep their names.
        settings = sorted(item for item in changed.items() if item[0] not in ignored)
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()
        return f"{self.data}-{self.method}-{digest[:10]}"


def for_real_sites(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of a study between institutions, which its rehearsal shares."""
    defaults: dict[str, Any] = {"method": Config.model_fields["method"].default}
    if settings.get("privacy") in ("patient", "record"):
        defaults = {"method": "FedSGD", "epsilon": _EPSILON}
    method = settings.get("method", defaults["method"])
    # A baseline has one client, and so no sum.
    if not settings.get("pooled") and settings.get("only_site") is None:
        defaults |= {"secure": True} if method in _MASKED else {}
        defaults |= {"message_bits": 8} if method == "RelayAdam" else {}
        if method in tuple(methods.DECENTRALIZED):
            defaults["max_grad_norm"] = _POOLED_NORM if method == "RelayAdam" else _OWN_NORM
    return {**defaults, **settings}


def for_private_runs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of record and patient privacy, which would otherwise lose a rare class."""
    if settings.get("privacy") not in ("patient", "record"):
        return dict(settings)
    rate = {"sampling_rate": 0.5} if settings.get("method") == "FedSGD" else {}
    return {"class_weights": "auto", **rate, **settings}


def known(value: str, names: Iterable[str]) -> str:
    """Returns the value, or refuses it and suggests the nearest name."""
    names = list(names)
    if value not in names:
        raise ValueError(f"{value!r} is unknown. {_nearest(value, names)} All: {', '.join(names)}")
    return value


def parse(
    settings: Mapping[str, Any], origin: str = "the settings", schema: type[Config] = Config
) -> Config:
    try:
        return schema(**settings)
    except pydantic.ValidationError as error:
        problems = "\n".join(f"  {_described(problem)}" for problem in error.errors())
        raise ValueError(f"can't use {origin}:\n{problems}") from None


def _described(problem: Any) -> str:
    name = problem["loc"][0] if problem["loc"] else None
    if problem["type"] == "extra_forbidden" and isinstance(problem["input"], dict):
        return f"[{name}]: settings go at the top of the file, in no table"
    if problem["type"] == "extra_forbidden":
        return f"{name}: there is no such setting. {_nearest(str(name), Config.model_fields)}"
    if problem["type"] == "missing":
        return f"{name}: it is needed. {Config.model_fields[str(name)].description}"
    if problem["type"] == "value_error":
        return f"{name}: {problem['ctx']['error']}" if name else str(problem["ctx"]["error"])
    return f"{name}: {problem['msg'].replace('Input', 'it')}, not {problem['input']!r}"


def _nearest(value: str, names: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(value.lower(), by_lower_case, 1, 0)[0]
    return f"The nearest is {by_lower_case[nearest]!r}."
