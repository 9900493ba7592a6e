"""What a steady step asks of a device: its launches, copies, waits and allocations."""

import pytest
import torch

import fastkl
from fastkl import topology
from fastkl.comm import staging
from fastkl.ops import sums
from fastkl.ops.uploads import Uploader
from tests.comm.test_channels import connect, connected_transports, in_threads
from tests.helpers import OPTIMIZERS, shorten_warm_up
from tests.network.gossip.wires import Run
from tests.stand_in import streams
from tests.stand_in.device import DEVICE, HOST
from tests.stand_in.kernels import use_triton

SIZE = 200


@pytest.fixture(autouse=True)
def _triton_and_small_chunks(monkeypatch):
    use_triton(monkeypatch)
    monkeypatch.setattr(sums, "_LEAST_CHUNK_BYTES", 256)


class Client:
    def __init__(self, name, peer, device=DEVICE, **options):
        self.weights = torch.zeros(SIZE, device=device, requires_grad=True)
        self.optimizer = OPTIMIZERS[name]([self.weights], peer=peer, **options)
        self._generator = torch.Generator().manual_seed(peer.rank if peer else 0)

    def prepare(self):
        """A gradient at a new address, and another lr."""
        self._last = self.weights.grad
        self.weights.grad = torch.randn(SIZE, generator=self._generator).to(self.weights.device)
        self.optimizer.param_groups[0]["lr"] *= 0.9


def counted_round(clients):
    for client in clients:
        client.prepare()
    with streams.counting() as counts:
        for client in clients:
            client.optimizer.step()
    return counts


def steady_round(clients):
    return [counted_round(clients) for _ in range(3)][-1]


def test_the_device_notices_a_missing_wait():
    vector, host, side = torch.ones(4, device=DEVICE), torch.zeros(4).pin_memory(), streams.Stream()
    vector.record_stream(side)
    vector.add_(1)
    with streams.stream(side):
        with pytest.raises(RuntimeError, match="no fixed order"):
            host.copy_(vector, non_blocking=True)
        side.wait_stream(streams._DEFAULT)
        host.copy_(vector, non_blocking=True)
    assert host.tolist() != [2] * 4
    side.synchronize()
    assert host.tolist() == [2] * 4
    with streams.counting() as counts:
        (vector * 2).sum().item()
    assert counts == {"launches": 2, "allocations": 2, "downloads": 1, "waits": 1}


@pytest.mark.parametrize("on_device", [False, True])
def test_a_lone_step_is_one_launch(on_device):
    lr = torch.tensor(0.1, device=DEVICE) if on_device else 0.1
    assert steady_round([Client("relay", None, lr=lr)]) == {"launches": 1, "uploads": 1}


def test_each_dtype_takes_a_launch():
    params = [torch.zeros(5, dtype=d, device=DEVICE) for d in [torch.float32, torch.bfloat16] * 2]
    optimizer = fastkl.KLAdam(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    with streams.counting() as counts:
        optimizer.step()
    assert counts == {"launches": 2, "uploads": 2}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_simulated_client_launches_once_for_each_phase(name):
    clients = [Client(name, peer) for peer in fastkl.simulate(topology.ring(3), [1, 2, 3])]
    # A simulated relay first takes a copy of its gradients, since its round ends later.
    each = 3 if name == "relay" else len(clients[0].optimizer.phases)
    assert steady_round(clients) == {"launches": 3 * each, "uploads": 3 * each}


def test_the_host_waits_only_when_it_is_far_ahead_and_overwrites_nothing():
    uploader = Uploader(16, DEVICE)
    with streams.counting() as counts:
        for number in range(64):
            uploader.upload(number.to_bytes(8, "little"))
    assert counts == {"uploads": 64}
    with streams.counting() as counts:
        for number in range(64, 128):
            uploader.upload(number.to_bytes(8, "little"))
    assert counts == {"uploads": 64, "waits": 2}
    assert uploader.block[0].item() == 127


def placed(name, graph, on_device, join, **options):
    """The counts of the one client that is on the device. All must equal their simulation."""

    if name == "relay" and join is through_a_coordinator:
        options["secure"] = True

    def client(peer):
        return Client(name, peer, DEVICE if peer.rank == on_device else HOST, **options)

    def run(peer):
        with peer:
            own, counts = client(peer), None
            for _ in range(4):
                if peer.rank == on_device:
                    counts = counted_round([own])
                else:
                    own.prepare()
                    own.optimizer.step()
        return own.weights.cpu(), counts

    found = join(graph, run)
    assert [each for each in found if isinstance(each, BaseException)] == []
    simulated = list(map(client, fastkl.simulate(graph, range(10, 10 * graph.size + 1, 10))))
    for _ in range(4):
        counted_round(simulated)
    for (weights, _), expected in zip(found, simulated, strict=True):
        assert torch.equal(weights, expected.weights.cpu())
    return found[on_device][1]


def over_links(graph, run):
    return in_threads(lambda each: run(connect(graph, each)), connected_transports(graph.size))


def through_a_coordinator(graph, run):
    study = Run(sites=graph.size, graph=lambda _: graph)
    return study.play(lambda site: run(study.join(site)))


@pytest.mark.parametrize("bits", [32, 4])
def test_a_relays_leaf_launches_twice_and_downloads_once(bits):
    counts = placed("relay", topology.star(3), 1, over_links, message_bits=bits)
    # Two blocks of arguments, and the total in as many parts as it has come in.
    assert 3 <= counts.pop("uploads") <= 2 + 4
    assert counts == {"launches": 2, "downloads": 1}


@pytest.mark.parametrize(("graph", "rank"), [(topology.star(3), 0), (topology.ring(5), 1)], ids=str)
def test_a_relay_adds_all_ready_chunks_at_once_and_downloads_once_for_all(graph, rank):
    counts = placed("relay", graph, rank, over_links)
    assert counts["launches"] == counts["downloads"] + 1
    assert not counts["allocations"] + counts["pins"]
    assert counts["waits"] <= (rank == 0)


@pytest.mark.parametrize(
    ("join", "rank"), [(through_a_coordinator, 0), (over_links, 0), (over_links, 1)]
)
def test_a_masked_sum_crosses_the_host_and_pins_nothing(join, rank):
    counts = placed("relay", topology.star(3), rank, join, secure=True, max_grad_norm=1.0)
    # The count of blocks that overflow, and the norm in two steps.
    assert counts["allocations"] == 3
    assert not counts["pins"]


@pytest.mark.parametrize("join", [over_links, through_a_coordinator])
def test_gossip_downloads_each_vector_once_for_both_neighbours(join):
    counts = placed("expectation", topology.ring(3), 0, join)
    assert (counts["launches"], counts["downloads"], counts["uploads"]) == (1, 2, 1 + 2 * 2)
    assert not counts["allocations"] + counts["pins"]


@pytest.mark.parametrize("join", [over_links, through_a_coordinator])
def test_a_moment_that_is_held_does_not_cross_again(join, monkeypatch):
    shorten_warm_up(monkeypatch, 1)
    counts = placed("corrected", topology.ring(3), 0, join)
    assert (counts["launches"], counts["downloads"], counts["uploads"]) == (1, 1, 1 + 2)


@pytest.mark.parametrize("name", ["corrected", "relay"])
def test_a_device_without_streams_copies_plainly(name, monkeypatch):
    monkeypatch.setattr(staging, "has_streams", lambda _: False)
    assert placed(name, topology.ring(3), 0, over_links)["waits"] > 1


def test_a_rule_of_several_exchanges_reuses_its_buffers():
    counts = placed("tracking", topology.ring(3), 0, over_links)
    assert (counts["launches"], counts["downloads"], counts["uploads"]) == (3, 2, 3 + 2 * 2)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_processes_all_hear_of_a_bad_sum_in_its_own_round_and_go_on(rank):
    def run(peer):
        with peer:
            own = Client("relay", peer, DEVICE if peer.rank == rank else HOST, message_bits=8)
            own.prepare()
            own.weights.grad.mul_(torch.inf if peer.rank == 1 else 1)
            with pytest.raises(fastkl.DivergenceError, match=r"client 1 .* round 0, so"):
                own.optimizer.step()
            own.prepare()
            own.optimizer.step()
        return bool(own.weights.isfinite().all() and own.weights.any())

    assert over_links(topology.ring(2), run) == [True, True]
