"""A client's answers to the server. Nothing leaves it but what these return."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset

from fastkl import privacy
from fastkl.federated.alignment import Alignment
from fastkl.federated.methods import Memory, Survey, Turn
from fastkl.federated.plan import Draw, NoiseAt
from fastkl.federated.protection import Secrets, charge
from fastkl.federated.site import Site
from fastkl.federated.store import Store
from fastkl.federated.trainer import Noise, fetch

QUESTIONS = "hello", "start", "join", "summarise", "fit", "train", "commit", "finish"


class Client:
    def __init__(self, index: int, dataset: Any, site: Site) -> None:
        if callable(dataset) and not hasattr(dataset, "__getitem__"):
            dataset = dataset()
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise TypeError(
                f"client {index}'s data is a {type(dataset).__name__}, not a Dataset with a "
                "length. Batches are drawn here, since the accountant covers no other sampler"
            )
        self._index, self._dataset, self._site = index, dataset, site
        self._settings, self._store = site.settings, Store(site.folder, f"client-{index}")
        self.alignment: Alignment | None = None
        self._memory: Memory = {}
        self._pending: tuple[int, Memory] | None = None
        self._ledger: privacy.Ledger | None = None
        self._masker: privacy.Masker | None = None
        self._attempt, self._paid_for = 0, -1

    def model(self) -> nn.Module:
        site = self._site
        return site.model if self.alignment is None else nn.Sequential(self.alignment, site.model)

    def hello(self) -> dict[str, Any]:
        size, channels = len(self._dataset), None
        if size and self._settings.method.surveys():
            inputs = fetch(self._dataset, [0], torch.device("cpu"))[0]
            if not isinstance(inputs, Tensor) or inputs.dim() < 2:
                raise TypeError(f"{self._settings.method} needs inputs with a channel dimension")
            channels = inputs.shape[1]
        return {"size": size, "channels": channels, "terms": self._site.terms()}

    def start(self, sizes: list[int], state: dict[str, Any]) -> list[Any] | None:
        site = self._site
        site.make_plan(sizes)
        site.adopt(state)
        saved = self._store.load(site.round)
        if saved is None and site.round:
            raise FileNotFoundError(f"client {self._index} has no checkpoint in {site.folder}")
        if self._settings.privacy and self._settings.noise_at is NoiseAt.STEP:
            self._ledger = self._store.ledger(self._settings.privacy, saved is not None)
        if saved is None:
            self._save()
        else:
            self._memory = saved["memory"]
            if saved["alignment"] is not None:
                self.alignment = Alignment(len(saved["alignment"]["start"]))
                self.alignment.load_state_dict(saved["alignment"])
                self.alignment.to(site.trainer.device)
        if self.alignment is None and "conclusion" in site.shared:
            self.fit(site.shared["conclusion"])
        return self._note_spent()

    def join(
        self, attempt: int, roster: int, spent: list[Any] | None, training: bool
    ) -> dict[str, Any]:
        """Pays for the round if it can, and makes a key. `spent` is the server's ledger."""
        self._site.note_spent("server", spent)
        self._attempt, joins = attempt, True
        self._site.shared["roster"] = roster
        if training and self._ledger is not None:
            release, planned = self._site.plan.training_release(self._index)
            steps = self._site.plan.steps(self._site.round, self._index)
            try:
                charge(self._ledger, release, steps, planned)
                self._paid_for = attempt
            except privacy.BudgetSpent:
                joins = False
        self._masker = privacy.Masker() if self._settings.secure else None
        key = self._masker and self._masker.public_key.hex()
        return {"joins": joins, "key": key, "spent": self._note_spent()}

    def summarise(self, upload: dict[str, Any]) -> Tensor | None:
        summary = self._settings.method.summarise(self._survey())
        self._save()
        if summary is None:
            return None
        return self._sealed(summary.flatten(), **upload).view(summary.shape)

    def fit(self, conclusion: Tensor) -> list[Any] | None:
        self._site.shared["conclusion"] = conclusion
        if self._site.plan.sizes[self._index]:
            alignment = self._settings.method.fit(self._survey(), conclusion)
            self.alignment = alignment.to(self._site.trainer.device)
            self._save()
        return self._note_spent()

    def train(self, mean_effective_steps: float, upload: dict[str, Any]) -> Tensor:
        site, method, trainer = self._site, self._settings.method, self._site.trainer
        trainer.reset()
        turn = Turn(
            trainer.weights(),
            trainer.split,
            self._settings.lr_in(site.round),
            site.plan.effective_steps(site.round, self._index),
            mean_effective_steps,
            copy.copy(self._memory),
            site.shared,
        )
        loss = self._take_steps(turn)
        vector = method.upload(turn, trainer.weights().sub_(turn.start))
        if self._settings.privacy is None:
            # The final 1 weighs the loss, and is lost with it if the vector is not finite.
            vector = torch.cat([vector, trainer.buffer_change(), vector.new_tensor([loss, 1])])
        if not vector.isfinite().all():
            message = f"client {self._index}'s update is not finite, and counts as zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            vector = torch.zeros_like(vector)
        elif any(value is not self._memory.get(name) for name, value in turn.memory.items()):
            self._pending = self._attempt, turn.memory
        return self._sealed(vector, **upload)

    def commit(self, attempt: int, state: dict[str, Any]) -> None:
        self._site.adopt(state)
        pending, self._pending = self._pending, None
        if pending is not None and pending[0] == attempt:
            self._memory = pending[1]
            self._save()

    def finish(self, spent: dict[str, list[Any]]) -> None:
        self._site.spent = spent

    def _take_steps(self, turn: Turn) -> float:
        """Returns the mean loss, or 0 at record level."""
        site, settings, trainer = self._site, self._settings, self._site.trainer
        steps, correction = (
            site.plan.steps(site.round, self._index),
            settings.method.correction(turn),
        )
        total = turn.start.new_zeros(())
        gradients_of = self._gradients if self._ledger is None else self._private_gradients
        with _own_random_stream(trainer.device):
            for gradients, loss in gradients_of(steps):
                if correction is not None:
                    with torch.no_grad():
                        correction(gradients, trainer.params)
                trainer.step(gradients, turn.lr, settings.momentum, settings.weight_decay)
                total += loss
        return float(total) / steps

    def _gradients(self, steps: int) -> Iterator[tuple[list[Tensor], Tensor | float]]:
        rng = self._site.plan.rng(Draw.TRAINING, self._site.round, self._index)
        _seed_torch(int(rng.integers(2**63)), self._site.trainer.device)
        indices, size = self._parts()[1], self._settings.batch_size
        batches: list[np.ndarray] = []
        while len(batches) < steps:
            batches += np.split(rng.permutation(indices), range(size, len(indices), size))
        for batch in batches[:steps]:
            yield self._site.trainer.gradients(*self._batch(batch))

    def _private_gradients(self, steps: int) -> Iterator[tuple[list[Tensor], Tensor | float]]:
        protection = self._settings.privacy
        assert protection is not None
        if self._paid_for != self._attempt:
            raise RuntimeError(f"client {self._index} was asked for a round it has not paid for")
        self._paid_for = -1
        (multiplier, rate), _ = self._site.plan.training_release(self._index)
        indices, secrets = self._parts()[1], self._secrets("steps")
        # Dropout's masks follow a sample's place in the batch, so they too must be secret.
        _seed_torch(secrets.random.getrandbits(63), self._site.trainer.device)
        for _ in range(steps):
            draws = np.frombuffer(secrets.random.randbytes(8 * len(indices)), np.uint64)
            batch = indices[draws <= np.uint64(max(0, int(rate * 2**64) - 1))]
            noise = Noise(
                protection.clip,
                multiplier,
                rate * len(indices),
                secrets.noise_seed(),
                protection.hardened,
            )
            samples = self._batch(batch) if len(batch) else None
            yield self._site.trainer.private_gradients(samples, noise), 0.0

    def _batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        inputs, targets = fetch(self._dataset, indices.tolist(), self._site.trainer.device)
        method = self._settings.method
        return method.training_inputs(inputs, self.alignment, self._site.shared), targets

    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices for statistics, and for training."""
        plan = self._site.plan
        size, (held, trained) = plan.sizes[self._index], plan.part_sizes(self._index)
        order = plan.rng(Draw.SPLIT, self._index).permutation(size)
        return np.sort(order[:held]), np.sort(order[size - trained :])

    def _survey(self) -> Survey:
        indices = self._parts()[0].tolist()
        images: Dataset = Subset(self._dataset, indices)
        sizes, protection = self._site.plan.sizes, self._settings.privacy
        return Survey(
            self._index, sizes, images, len(indices), protection, self._noised, self._memory
        )

    def _noised(self, statistic: Tensor, sensitivity: float) -> Tensor:
        assert self._ledger is not None
        multiplier = self._site.plan.statistics_release().noise_multiplier
        self._ledger.charge(multiplier)
        self._note_spent()
        seed = self._secrets("statistics").noise_seed()
        return privacy.add_noise(statistic, multiplier * sensitivity, seed=seed)

    def _sealed(
        self,
        vector: Tensor,
        weight: float,
        clip: float | None,
        noise_std: float | None,
        keys: list[str] | None,
        release: int,
    ) -> Tensor:
        """Weighted, and as far as asked clipped, noised and masked."""
        protection = self._settings.privacy
        if protection is not None and clip is not None and noise_std is not None:
            seed = Secrets(protection, "upload", self._index, release).noise_seed()
            vector = privacy.noisy_aggregate(
                [vector], [weight], clip=clip, noise_std=noise_std, seed=seed,
                hardened=protection.hardened,
            )  # fmt: skip
        else:
            vector = privacy.weighted_sum([vector], [weight], clip=clip)
        if self._masker is None:
            return vector
        return self._masker.mask(vector, map(bytes.fromhex, keys or ()))

    def _secrets(self, purpose: str) -> Secrets:
        assert self._settings.privacy is not None
        assert self._ledger is not None
        return Secrets(self._settings.privacy, purpose, self._index, self._ledger.releases)

    def _note_spent(self) -> list[Any] | None:
        """Here as well as at the server, so that the guarantee is true even if that is gone."""
        charged = None if self._ledger is None else self._ledger.state_dict()["charged"]
        self._site.note_spent(self._index, charged)
        return charged

    def _save(self) -> None:
        alignment = None if self.alignment is None else self.alignment.state_dict()
        self._store.save(self._site.round, {"memory": self._memory, "alignment": alignment})


def _own_random_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
