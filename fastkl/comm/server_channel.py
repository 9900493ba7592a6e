"""A server's questions to its clients, whether they are in its process or in their own."""

import atexit
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkl.checks import abridged
from fastkl.comm.link import Kind, Link, decode, encode
from fastkl.comm.peer import PeerError
from fastkl.comm.rendezvous import Rendezvous
from fastkl.comm.wire import Wire

Answer = Callable[[int, str, dict[str, Any]], Any]
"""Takes a client, a question and its arguments. All are made of JSON values and tensors."""

_SERVER_TIMEOUTS = 3
"""The server may train a client of its own, and then wait out a stalled one."""


def launched_with_peers() -> bool:
    return dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1


class ServerChannel:
    """Rank 0 is the server. With as many ranks as clients it is client 0 too."""

    def __init__(self, clients: int, distributed: bool, timeout: float) -> None:
        self.is_server, self.local_clients = True, list(range(clients))
        self.lost: set[int] = set()
        self._timeout, self._started_group = timeout, False
        self._links: dict[int, Link] = {}
        if distributed:
            self._connect(clients, Rendezvous(timeout))
            atexit.register(self.close)

    def _connect(self, clients: int, meeting: Rendezvous) -> None:
        self._started_group, self._store = meeting.started_group, meeting.store
        counts = meeting.gather(clients)
        spare = meeting.size - clients
        if len(set(counts)) > 1 or spare not in (0, 1):
            raise ValueError(
                f"{meeting.size} ranks are running, for {abridged(sorted(set(counts)))} clients: "
                "start one per client, and one more if the server is to have its own"
            )
        self.is_server = meeting.rank == 0
        self.local_clients = [meeting.rank - spare] if meeting.rank >= spare else []
        for rank in range(1, meeting.size) if self.is_server else [meeting.rank]:
            store = dist.PrefixStore(f"star {rank}", meeting.store)
            self._links[rank - spare] = Link(
                rank - spare, Wire(store, self.is_server, self._timeout)
            )

    def call(
        self, question: str, arguments: Mapping[int, dict[str, Any]], answer: Answer
    ) -> Iterator[tuple[int, Any]]:
        """Each client's reply, in the order of `arguments`. `answer` replies for local ones.

        A client that is dead or late joins `lost`, and PeerError follows the last reply.
        """
        for client, link in self._links.items():
            if client in arguments:
                _send(link, [question, arguments[client]])
            else:
                link.send(Kind.WAITING)
        failure, deadline = None, None
        for client in arguments:
            try:
                if client in self._links:
                    deadline = deadline or time.monotonic() + self._timeout
                    reply = _receive(self._links[client], lambda at=deadline: at)  # type: ignore[misc]
                else:
                    reply = answer(client, question, arguments[client])
            except PeerError as error:
                failure = PeerError(f"client {client} has dropped out: {error}", client)
                self._drop(client, failure)
            else:
                yield client, reply
        if failure is not None:
            raise failure

    def _drop(self, client: int, reason: PeerError) -> None:
        self.lost.add(client)
        # Closed for good: a late upload, beside the repeated round's sum, would give it away.
        if link := self._links.pop(client, None):
            link.close(0)
        warnings.warn(str(reason), stacklevel=2)

    def serve(self, answer: Answer) -> tuple[str, Any]:
        """In a client's process: answers the server's next question, and returns both."""
        ((client, link),) = self._links.items()
        start, patience = time.monotonic(), _SERVER_TIMEOUTS * self._timeout
        try:
            question, arguments = _receive(link, lambda: max(start, link.last_heard) + patience)
        except PeerError as error:
            cause = f": {error}" if error.rank is None else ", or has dropped this client"
            raise PeerError(f"the server has stopped{cause}") from None
        reply = answer(client, question, arguments)
        _send(link, reply)
        return question, reply

    def close(self, error: BaseException | None = None) -> None:
        """Tells the others of an error. A client tells only its type: the text may quote data."""
        atexit.unregister(self.close)
        told = None
        if error is not None:
            told = PeerError(repr(error) if self.is_server else f"it raised {type(error).__name__}")
        for link in self._links.values():
            link.say_goodbye(told)
        deadline = time.monotonic() + self._timeout
        while self._links:
            self._links.popitem()[1].close(deadline)
        if self._started_group and dist.is_initialized():
            self._started_group = False
            dist.destroy_process_group()


def _send(link: Link, value: Any) -> None:
    """JSON, with each tensor in a parcel of its own after it."""
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> dict[str, Any]:
        tensors.append(tensor.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8))
        return {"tensor of": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}

    for parcel in (encode(value, set_aside), *tensors):
        link.send(Kind.PARCEL, parcel)


def _receive(link: Link, deadline: Callable[[], float]) -> Any:
    def parcel() -> Tensor:
        with link.changed:
            while not link.parcels:
                if link.ended is not None:
                    raise PeerError("it has left", link.rank) if link.said_goodbye else link.ended
                if (seconds := deadline() - time.monotonic()) <= 0:
                    raise PeerError("it is stalled, or timeout is short")
                link.changed.wait(seconds)
            return link.parcels.popleft()

    def restored(entry: dict[str, Any]) -> Any:
        if "tensor of" not in entry:
            return entry
        return parcel().view(getattr(torch, entry["tensor of"])).view(entry["shape"])

    return decode(parcel(), restored)
