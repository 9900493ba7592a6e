"""A federated run, in one process or under torchrun."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import Dataset

from fastkl import checks
from fastkl.comm import ServerChannel, Transport, launched_with_peers
from fastkl.federated.alignment import Moments
from fastkl.federated.client import Client
from fastkl.federated.coordinator import Coordinator
from fastkl.federated.masking_keys import SignedKeys
from fastkl.federated.message_sizes import require_sendable
from fastkl.federated.methods import FedAlign, FedSGD, Method
from fastkl.federated.modes import select_mode
from fastkl.federated.protection import Balanced, Guarantee, Protection
from fastkl.federated.server import Server
from fastkl.federated.server_optimizer import OptimizerFactory
from fastkl.federated.serving import NetworkServing, Serving
from fastkl.federated.settings import Default, DefaultInt, Settings, or_default
from fastkl.federated.state import Round, RunState
from fastkl.federated.trainer import Loss
from fastkl.network.channel import NetworkChannel
from fastkl.network.member import Member, as_member
from fastkl.nn.snapshot import Snapshot
from fastkl.nn.tensors import require_initialised

_BATCH_SIZE, _LR, _MOMENTUM = DefaultInt(10), Default(0.01), Default(0.9)


class Federation:
    """Trains one model on several clients' data, through a server. Loop over `run()`.

    In each round the clients train copies of the global model with SGD, and the server combines
    their changes. All of them run in this process, unless it was launched with others. Under
    torchrun, start one process for each client, or one more for the server, which is rank 0.
    Between institutions, each site and the coordinator pass their own `network` folder.

    Args:
        model: The global model, which is trained in place. Each round follows the server's in
            which parameters require a gradient, and in each submodule's mode. If it is wholly in
            evaluation mode, it trains in its last round's modes, or at first in training mode.
        loss: Takes the model's outputs and the targets, and returns the batch's mean loss.
        datasets: For each client, a Dataset of (input, target) pairs or of dicts with the keys
            `"image"` and `"label"`, or a function that returns one. Only the client's own process
            touches its entry. With `network`, a site may pass a list of its own entry alone, and
            the coordinator an empty list.
        method: How clients train and how the server combines them. The default is `FedAlign()` for
            images, and leaves other inputs as they are, as `FedAvg()` does.
        rounds: The number of rounds in the whole run, counting those before a resume.
        local_epochs: How many passes a client makes over its data in a round.
        batch_size: The size of a client's batches. At record or patient level it is the expected
            number of those units. `FedSGD` has its own meaning and default for it, as for `lr` and
            `momentum`.
        lr: The clients' learning rate, or a function that gives it for a round, counted from 0.
        momentum: The momentum of the clients' SGD, which restarts in each round.
        weight_decay: The weight decay of the clients' SGD.
        participation: The share of the clients that train in each round.
        delay: Simulates slow clients. In each round, a client takes a share of its steps that is
            drawn uniformly from [1 − delay, 1].
        privacy: A `Privacy` or a `PaperPrivacy`. Without one the run has no privacy guarantee.
        secure: Masks the uploads, so that the server learns only their sum. A round then needs two
            clients. It is on by default with `network`, where the sites sign their masking keys,
            unless release 0.2.0 made that network.
        folder: Where to save a checkpoint after every round. A run that is there is resumed.
        autocast: `torch.bfloat16` for mixed precision. It may differ between processes, and
            after a resume.
        timeout: The seconds that a client has for a round before it is dropped.
        distributed: Whether the parties run in several processes. By default they do if this
            process was launched with others.
        seed: Fixes each round's clients, delays and batches, but nothing that privacy keeps secret.
        server_optimizer: A function from a list of parameters to a torch optimizer, which the
            server steps once a round with minus the method's change as the gradient. With
            `FedAvg()`, `functools.partial(torch.optim.Adam, lr=1e-2)` gives FedAdam, and SGD with
            momentum gives FedAvgM. By default the change is added as it is.
        transport: Your own way of reaching the other processes, in place of torch.distributed. Its
            rank 0 is the server, and it is closed with the federation.
        network: This member's folder from `fastkl network init`, or the `Member` loaded from it.
            The parties then talk over mutual TLS, and may start in any order. Training runs while
            the network's quorum is present, and a site that was away returns at the current round.
            `folder` is by default `checkpoints` in the member's folder.
        class_weights: Under record or patient privacy, a weight for each class, or `Balanced`.
            They apply after clipping, which would cancel weights in the loss. Each target must be
            a class's number, or its probability for each class.
        max_grad_ratio: A gradient counts as zero if its norm is over this many times that of the
            model's weights, or is over both this number and ten times the client's largest in
            earlier rounds, or after five steps of its first. So does an update if over a tenth of
            its gradients do. At `(1 - momentum) / lr`, one gradient would move the weights by their
            own size. Privacy clips already, and refuses it.

    Attributes:
        model: The global model.
        network: The connection, which has the members' names and status, or None.

    Raises:
        ValueError: If an argument is outside its range, the processes disagree on a setting, the
            folder holds another run, `privacy` does not cover the model or the method, or the model
            is too large for the network's messages.
        TypeError: If an argument or a client's data is of the wrong kind.
        FileNotFoundError: If the folder lacks a client's checkpoint or a privacy ledger.
        PeerError: If another process fails before the run has started, or the coordinator refuses
            this site.

    Examples:
        >>> from fastkl.federated import FedAvg, Federation
        >>> datasets = [
        ...     torch.utils.data.TensorDataset(torch.rand(size, 4), torch.randint(2, (size,)))
        ...     for size in (20, 30)
        ... ]
        >>> model, loss = torch.nn.Linear(4, 2), torch.nn.functional.cross_entropy
        >>> federation = Federation(model, loss, datasets, FedAvg(), rounds=2)
        >>> [(round.number, round.clients) for round in federation.run()]
        [(1, [0, 1]), (2, [0, 1])]
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        datasets: Sequence[Dataset | Callable[[], Dataset]],
        method: Method | None = None,
        *,
        rounds: int,
        local_epochs: int = 1,
        batch_size: int = _BATCH_SIZE,
        lr: float | Callable[[int], float] = _LR,
        momentum: float = _MOMENTUM,
        weight_decay: float = 0.0,
        participation: float = 1.0,
        delay: float = 0.0,
        privacy: Protection | None = None,
        secure: bool | None = None,
        folder: str | os.PathLike[str] | None = None,
        autocast: torch.dtype | None = None,
        timeout: float = 3600,
        distributed: bool | None = None,
        seed: int = 0,
        server_optimizer: OptimizerFactory | None = None,
        transport: Transport | None = None,
        network: str | os.PathLike[str] | Member | None = None,
        class_weights: Sequence[float] | Tensor | Balanced | None = None,
        max_grad_ratio: float | None = None,
    ) -> None:
        one_step = isinstance(method, FedSGD)
        member = None if network is None else as_member(network)
        secure = _is_secure_by_default(member) if secure is None else secure
        settings = Settings(
            FedAlign() if method is None else method, rounds, local_epochs,
            or_default(batch_size, 256 if one_step else None),
            or_default(lr, 1.0 if one_step and server_optimizer is not None else None),
            or_default(momentum, 0.0 if one_step else None),
            weight_decay, participation, delay, privacy, secure, autocast, seed,
            class_weights.tolist() if isinstance(class_weights, Tensor) else class_weights,
        )  # fmt: skip
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
        if not isinstance(datasets, Sequence) or not (datasets or network is not None):
            raise TypeError("datasets must be a list with an entry for each client")
        if (transport is not None or network is not None) and distributed is False:
            raise ValueError(
                "a transport or network joins several processes, but distributed is False"
            )
        if transport is not None and network is not None:
            raise ValueError("pass either a transport or a network")
        checks.positive("timeout", timeout)
        self.model = model
        state = self._state = RunState(
            model, loss, settings, None if folder is None else Path(folder)
        )
        if max_grad_ratio is not None:
            if privacy is not None:
                raise ValueError("privacy bounds each update already, so leave max_grad_ratio out")
            state.max_grad_ratio = checks.positive("max_grad_ratio", max_grad_ratio)
        self.network: NetworkChannel | None = None
        self._channel: ServerChannel
        if member is None:
            self._mode = select_mode(state)
            distributed = launched_with_peers() if distributed is None else distributed
            self._channel = ServerChannel.open(len(datasets), distributed, timeout, transport)
            state.simulated = not distributed and transport is None
        else:
            self._channel = self.network = self._open_network(member, len(datasets), timeout)
        self._closed = self._finished = False
        self._measure: Callable[[int, nn.Module], Any] | None = None
        self._driver: Server | Serving
        with self._closing_on_error():
            self._clients = {}
            with self._channel.as_client():
                for index in self._channel.local_clients:
                    data = datasets[0 if len(datasets) == 1 else index]
                    self._clients[index] = Client(
                        index, data, state, self._mode, not self.is_server
                    )
            if not self.is_server:
                (client,) = self._clients.values()
                serving = Serving if self.network is None else NetworkServing
                self._driver = serving(state, client, self._channel)
            else:
                server, count = Server, len(datasets)
                if self.network is not None:
                    server = functools.partial(Coordinator, timeout=timeout)  # type: ignore[assignment]
                    count = self.network.clients
                self._driver = server(
                    state, self._mode, self._channel, count, self._handle, server_optimizer,
                    default_method=method is None,
                )  # fmt: skip
            self._driver.start()

    def _open_network(self, member: Member, datasets: int, timeout: float) -> NetworkChannel:
        """Checks all that it can before it connects."""
        state = self._state
        require_initialised(state.model)
        if not member.is_coordinator and datasets not in (1, len(member.sites)):
            raise ValueError(
                f"datasets has {datasets} entries: pass {member.name}'s alone, or one for each of "
                f"the {len(member.sites)} sites"
            )
        require_sendable(state.model, state.method, state.settings.secure, member.largest_message)
        state.networked = True
        # A quorum of all sites falls when one is revoked, and only the coordinator hears of that.
        if member.quorum < len(member.sites) - len(member.revoked):
            state.quorum = member.quorum
        state.folder = state.folder or member.folder / "checkpoints"
        self._mode = select_mode(state)
        channel = NetworkChannel(member, timeout)
        state.masking_keys = SignedKeys(channel)
        return channel

    @property
    def is_server(self) -> bool:
        """Whether the server runs in this process."""
        return self._channel.is_server

    @property
    def local_clients(self) -> list[int]:
        """The clients whose data is in this process."""
        return list(self._clients)

    @property
    def rounds_done(self) -> int:
        """How many rounds are complete, counting those before a resume."""
        return self._state.round

    @property
    def attendance(self) -> dict[int, dict[str, int]] | None:
        """For each client, the rounds in which it `"counted"`, and the others by their reason.

        The reasons are `"absent"`, `"late"` over a network, `"not_called"`, `"out_of_budget"`,
        `"not_finite"`, `"too_large"`, and `"unrecorded"` for the rounds that an earlier release
        ran. Under privacy no ε would cover the two faults of an update, so a client does not tell
        of them, and such a round is among those that counted.

        The server has every client's, and a network's site its own once `run` has ended. It is None
        in other processes, and where the rounds' clients are secret.
        """
        return self._state.attendance

    @property
    def epochs_done(self) -> float | None:
        """The passes over all the clients' data that have counted, where `attendance` tells."""
        return self._state.epochs

    @property
    def target(self) -> Moments | None:
        """FedAlign's common moments, to which a new site fits its own `Alignment`.

        It is None for other methods, for inputs that are not aligned, and before the first round.
        """
        found = self._state.statistics
        aligns = isinstance(self._state.settings.method, FedAlign)
        return Moments(*found[:4]) if aligns and found is not None else None

    @property
    def class_shares(self) -> list[float] | None:
        """Each class's share of the units, as `Balanced` has found it so far, or None.

        The guarantee covers them. They are noisy, so one may be below 0.
        """
        tally = self._state.tally
        return [each / tally[-1] for each in tally[:-1]] if tally and tally[-1] else None

    @property
    def guarantee(self) -> Guarantee | None:
        """The privacy of all that the run has released, also before a resume, or None."""
        return self._mode.guarantee()

    def model_for(self, client: int) -> nn.Module:
        """Gives the model as one client should use it on its own inputs.

        Args:
            client: One of `local_clients`.

        Returns:
            The global model. If the method has fitted an `Alignment`, it is a Sequential of that
                client's alignment and the global model.

        Raises:
            ValueError: If the client is not in this process.
        """
        if client not in self._clients:
            raise ValueError(f"client {client} is not in this process")
        return self._clients[client].model()

    def run(self) -> Iterator[Round]:
        """Runs the rounds that are left. Every process must loop over it.

        It ends early, with a warning, if the privacy budget is spent.

        Yields:
            A record of each round, once `model` holds its result.

        Raises:
            PeerError: If the server has stopped, or too few clients are left for a round. Over a
                network both are waited for. A client also raises it to refuse a request that its
                own settings do not foresee.
            DivergenceError: At the end of a run over a network, if no update has counted.
            FloatingPointError: If the server's update is not finite.
            ValueError: If no parameter is left to train. Under privacy, also if BatchNorm turns
                live, the loss gives a single sample no gradient, or a round has been paid for
                twice and is still not complete.
            RuntimeError: If a parameter was replaced, or the federation is closed, as it is after
                any error.
        """
        rounds = self._driver.rounds()
        while not self._finished:
            with self._closing_on_error():
                round = next(rounds, None)
            self._finished = round is None
            if round is not None:
                try:
                    yield round
                except GeneratorExit:  # The caller has left its loop.
                    alive = not self._closed and not sys.is_finalizing()
                    if alive and isinstance(self._driver, Server):
                        self._driver.remember_plan()
                    raise

    def evaluate(self, measure: Callable[[int, nn.Module], Any]) -> dict[int, Any]:
        """Measures the model at each client. Every process must call it after the same round.

        The results are sent to the server as they are, so no privacy guarantee covers them.

        Args:
            measure: Is called as `measure(client, model_for(client))` in the client's own process,
                with the model in evaluation mode. It returns tensors or JSON values. The modes are
                put back afterwards, as is whatever it changes, such as the weights.

        Returns:
            The results by client. The server gets all of them, and another process its own. Over a
                network, the coordinator lacks those of sites that are away.

        Raises:
            RuntimeError: If the processes do not call it together, or the federation is closed.
            PeerError: If the server has stopped.
        """
        self._measure = measure
        try:
            with self._closing_on_error():
                if isinstance(self._driver, Server):
                    return self._driver.evaluate()
                (client,) = self._clients
                return {client: self._driver.evaluate(lambda: self._handle(client, "evaluate", {}))}
        finally:
            self._measure = None

    def close(self) -> None:
        """Disconnects from the other processes. So does the end of a `with` block or the script."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _handle(self, client: int, request: str, arguments: dict[str, Any]) -> Any:
        """A local client's reply to a request that is made in this process."""
        if request != "evaluate":
            return self._clients[client].answer(request, arguments)
        assert self._measure is not None
        return _measured(self._measure, client, self.model_for(client))

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        if self._closed:
            raise RuntimeError("this Federation is closed: build it again to resume")
        try:
            yield
        except BaseException as error:
            self._closed = True
            self._channel.close(error)
            raise


def _is_secure_by_default(member: Member | None) -> bool:
    """A site can't tell whether an earlier network's run has begun, and a resume keeps `secure`."""
    if member is not None and member.format == 1:
        warnings.warn(
            "the coordinator can read each site's updates, since release 0.2.0 made this network: "
            "pass secure=True for a new run, or secure=False to go on without this warning",
            stacklevel=3,
        )
    return member is not None and member.format > 1


def _measured(measure: Callable[[int, nn.Module], Any], client: int, model: nn.Module) -> Any:
    snapshot = Snapshot(model)
    try:
        try:
            model.eval()
        except NotImplementedError:  # A part from torch.export has the mode it was exported in.
            for module in model.modules():
                module.training = False
        result = measure(client, model)
        # A result may be a view of a weight, which is about to be put back.
        views = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        return tree_map_only(Tensor, Tensor.clone, result) if views else result
    finally:
        snapshot.restore()
