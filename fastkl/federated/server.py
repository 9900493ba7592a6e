"""The server's side of a run: who takes part, the sums, and the global model."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl import privacy
from fastkl.comm.peer import PeerError, require_same_config
from fastkl.comm.server_channel import Answer, ServerChannel
from fastkl.federated.plan import NoiseAt
from fastkl.federated.protection import PaperPrivacy, Privacy, Secrets, charge
from fastkl.federated.site import Round, Site
from fastkl.federated.store import Store
from fastkl.federated.trainer import averaged_buffers, like
from fastkl.privacy.accountant import Release

_FEW_CLIENTS = 100


class Server:
    def __init__(self, site: Site, channel: ServerChannel, clients: int, answer: Answer) -> None:
        self._site, self._channel, self._answer = site, channel, answer
        self._settings, self._everyone = site.settings, range(clients)
        self._store = Store(site.folder, "server")
        self._ledger: privacy.Ledger | None = None
        self._exhausted: set[int] = set()
        self._absent: list[int] = []
        self._attempt = 0

    def start(self) -> None:
        site, protection = self._site, self._settings.privacy
        hellos = dict(self._ask("hello", self._everyone))
        for client, hello in hellos.items():
            require_same_config("the server", site.terms(), f"client {client}", hello["terms"])
        channels = {client: h["channels"] for client, h in hellos.items() if h["channels"]}
        if len(set(channels.values())) > 1:
            raise ValueError(f"the clients' inputs differ in their channels: {channels}")
        self._channels = max(channels.values(), default=0)
        site.make_plan([hello["size"] for hello in hellos.values()])
        resumed = self._resume()
        if protection is not None and protection.unit == "client":
            self._ledger = self._store.ledger(protection, resumed)
            site.note_spent("server", self._ledger.state_dict()["charged"])
            if len(site.plan.members) < _FEW_CLIENTS:
                warnings.warn(
                    f"with {len(site.plan.members)} clients, the noise that hides one leaves "
                    'little to learn from: consider unit="record"',
                    stacklevel=2,
                )
        if not resumed:
            self._save()
        for client, spent in self._ask(
            "start", self._everyone, sizes=site.plan.sizes, state=site.publish()
        ):
            self._site.note_spent(client, spent)

    def rounds(self) -> Iterator[Round]:
        site = self._site
        while site.round < self._settings.rounds:
            lost = len(self._channel.lost)
            try:
                self._run_round()
            except PeerError:
                if len(self._channel.lost) == lost:
                    raise
                continue
            except privacy.BudgetSpent:
                message = f"the privacy budget is spent after {site.round} rounds, so the run ends"
                warnings.warn(message, stacklevel=3)
                break
            self.tell("commit", attempt=self._attempt, state=site.publish())
            self._save()
            yield Round(site.round, *site.outcome)
        self.tell("finish", spent=site.spent)

    def _run_round(self) -> None:
        site, settings, plan = self._site, self._settings, self._site.plan
        left, fewest = len(set(plan.members) - self._channel.lost), settings.fewest_clients
        if left < fewest:
            raise PeerError(f"a round needs {fewest} of the clients, and there remain {left}")
        if self._absent != (absent := sorted(self._channel.lost | self._exhausted)):
            self._absent = absent
            site.shared["roster"] += 1
        due = "conclusion" not in site.shared or isinstance(settings.privacy, PaperPrivacy)
        if settings.method.surveys() and due:
            self._survey()
        release = None
        if self._ledger is not None:
            release, planned = plan.training_release(0)
            self._charge(release, planned)
        keys = self._join(self._cohort(), training=True)
        if len(keys) < settings.fewest_clients and not settings.secret_cohort:
            # Some have spent their budgets. Others take their places, if any are left.
            return self._run_round()
        # Where the cohort is secret, nothing may depend on who is in it.
        basis = plan.members if settings.secret_cohort else list(keys)
        samples = sum(plan.sizes[client] for client in basis)
        steps = sum(plan.sizes[k] * plan.effective_steps(site.round, k) for k in basis) / samples
        clip = settings.privacy.clip if settings.privacy else 0
        divisor = samples * (settings.participation if settings.secret_cohort else 1)
        total = self._sum("train", keys, basis, divisor, clip, release, mean_effective_steps=steps)
        assert total is not None
        present = sum(plan.sizes[k] for k in plan.members if k not in self._absent)
        loss = self._apply(total, samples / present)
        site.round += 1
        site.outcome = None if settings.secret_cohort else list(keys), loss

    def _survey(self) -> None:
        site, method, protection = self._site, self._settings.method, self._settings.privacy
        release, bound = None, 0.0
        if self._ledger is not None and protection is not None and method.releases(protection):
            release, bound = site.plan.statistics_release(), method.summary_bound(self._channels)
            self._charge(release, 1)
        members = [client for client in site.plan.members if client not in self._absent]
        keys = self._join(members, training=False)
        samples = sum(site.plan.sizes[client] for client in keys)
        mean = self._sum("summarise", keys, members, samples, bound, release)
        site.shared["conclusion"] = method.conclude(mean, protection)
        self._save()
        for client, spent in self._ask(
            "fit", self._present(), conclusion=site.shared["conclusion"]
        ):
            self._site.note_spent(client, spent)

    def _cohort(self) -> list[int]:
        settings, plan = self._settings, self._site.plan
        if not settings.secret_cohort:
            return plan.cohort(self._site.round, self._absent)
        draw = self._secrets("cohort").random.random
        return [
            k for k in plan.members if draw() < settings.participation and k not in self._absent
        ]

    def _join(self, cohort: Sequence[int], training: bool) -> dict[int, str | None]:
        """The clients that can afford to take part, with their keys."""
        self._attempt += 1
        keys = {}
        news = {"roster": self._site.shared["roster"], "spent": self._site.spent.get("server")}
        for client, reply in self._ask(
            "join", cohort, attempt=self._attempt, training=training, **news
        ):
            self._site.note_spent(client, reply["spent"])
            if reply["joins"]:
                keys[client] = reply["key"]
            else:
                self._exhausted.add(client)
        able = set(self._site.plan.members) - self._channel.lost - self._exhausted
        if len(able) < self._settings.fewest_clients:
            raise privacy.BudgetSpent
        return keys

    def _sum(
        self,
        question: str,
        keys: dict[int, str | None],
        basis: Sequence[int],
        divisor: float,
        clip: float,
        release: Release | None,
        **arguments: Any,
    ) -> Tensor | None:
        """Σ (nₖ / divisor)·uploadₖ, one upload at a time. `release` asks for client-level noise."""
        settings, sizes = self._settings, self._site.plan.sizes
        unit_noise = clip * release.noise_multiplier if release else 0
        needed = unit_noise * max(sizes[client] for client in basis) / divisor
        common = {
            "clip": clip if release else None,
            "keys": list(keys.values()) if settings.secure else None,
            "release": self._ledger.releases if self._ledger else 0,
        }
        requests = {}
        for client in keys:
            weight, noise_std = sizes[client] / divisor, None
            if release and settings.noise_at is NoiseAt.UPLOAD:
                noise_std = weight * unit_noise
            elif release and settings.noise_at is NoiseAt.SHARES:
                assert isinstance(settings.privacy, Privacy)
                noise_std = needed / math.sqrt(len(keys) - settings.privacy.colluding)
            upload = {"weight": weight, "noise_std": noise_std, **common}
            requests[client] = {"upload": upload, **arguments}
        total = self._added(self._channel.call(question, requests, self._answer), len(keys))
        if release is None or settings.noise_at is not NoiseAt.SERVER:
            return total
        assert settings.privacy is not None
        if total is None:
            total = torch.zeros_like(self._site.trainer.weights())
        seed = self._secrets("noise").noise_seed()
        return privacy.add_noise(total, needed, seed=seed, hardened=settings.privacy.hardened)

    def _added(self, replies: Iterable[tuple[int, Tensor | None]], count: int) -> Tensor | None:
        uploads = (upload for _, upload in replies if upload is not None)
        first = next(uploads, None)
        if first is None:
            return None
        vectors = (
            upload.flatten().to(first.device) for upload in itertools.chain([first], uploads)
        )
        if self._settings.secure:
            return privacy.unmask(vectors, count).view(first.shape)
        return privacy.weighted_sum(vectors, [1.0] * count).view(first.shape)

    @torch.no_grad()
    def _apply(self, total: Tensor, cohort_share: float) -> float | None:
        """Returns the mean loss, if the uploads hold it."""
        site, method = self._site, self._settings.method
        params: list[Tensor] = [p for p in site.model.parameters() if p.requires_grad]
        length = sum(param.numel() for param in params)
        total, end = total.to(site.trainer.device, site.trainer.dtype), method.upload_length(length)
        torch._foreach_add_(params, like(total[:length], params))
        method.absorb(site.shared, total[length:end], cohort_share)
        if self._settings.privacy is not None:
            return None
        buffers = averaged_buffers(site.model)
        for buffer, change in zip(buffers, like(total[end:-2], buffers), strict=True):
            buffer.add_(change)
        return float(total[-2] / total[-1])

    def _charge(self, release: Release, planned: int) -> None:
        assert self._ledger is not None
        charge(self._ledger, release, 1, planned)
        self._site.note_spent("server", self._ledger.state_dict()["charged"])

    def _secrets(self, purpose: str) -> Secrets:
        assert self._settings.privacy is not None
        assert self._ledger is not None
        return Secrets(self._settings.privacy, purpose, self._ledger.releases)

    def _present(self) -> list[int]:
        return [client for client in self._everyone if client not in self._channel.lost]

    def _ask(self, question: str, clients: Iterable[int], **arguments: Any) -> Iterator[Any]:
        return self._channel.call(question, dict.fromkeys(clients, arguments), self._answer)

    def tell(self, question: str, **arguments: Any) -> dict[int, Any]:
        """All that are present. A client lost here has cost nothing."""
        replies = {}
        with contextlib.suppress(PeerError):
            for client, reply in self._ask(question, self._present(), **arguments):
                replies[client] = reply
        return replies

    def _resumable_terms(self) -> dict[str, Any]:
        terms = {**self._site.terms(), "clients' sizes": list(self._site.plan.sizes)}
        # More rounds may be added, unless the noise was calibrated to their number.
        if not isinstance(self._settings.privacy, Privacy):
            del terms["rounds"]
        return terms

    def _save(self) -> None:
        content = {"terms": self._resumable_terms(), "absent": self._absent}
        self._store.save(self._site.round, {**content, "state": self._site.publish()})

    def _resume(self) -> bool:
        saved = self._store.load()
        if saved is not None:
            origin = f"the run in {self._site.folder}"
            require_same_config("this run", self._resumable_terms(), origin, saved["terms"])
            self._site.adopt(saved["state"])
            self._absent = saved["absent"]
        return saved is not None
