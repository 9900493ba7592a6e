"""The same federations, with a real process for each party."""

import functools
import os
import runpy
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from fastkl import PeerError, privacy
from fastkl.federated import Privacy
from tests.comm.ranks import CONTEXT, HANG_SECONDS, results, run_ranks
from tests.federated.federations import SIZES, Failing, dataset, federation, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore:with .* clients")


def party(rank, _, method, options):
    opened = []

    def open_data(client):
        opened.append(client)
        return dataset(client, SIZES[client])

    datasets = [functools.partial(open_data, client) for client in range(3)]
    with federation(method, datasets=datasets, timeout=60, **options) as run:
        rounds = [tuple(round) for round in run.run()]
        outputs = run.evaluate(
            lambda client, model: model.eval()(dataset(client, 1).tensors[0]).detach()
        )
        return weights(run), rounds, opened, outputs, run.guarantee and run.guarantee.epsilon


@pytest.mark.parametrize(
    ("method", "ranks", "options"),
    [
        ("FedAlign", 3, {"participation": 0.7, "delay": 0.2}),
        ("SCAFFOLD", 4, {"secure": True}),
        ("FedRDN", 4, {}),
        ("FedAlign", 4, {"privacy": Privacy("record", 2, 1e-5, seed=1), "batch_size": 99}),
        ("FedNova", 3, {"privacy": Privacy("client", 2, 1e-5, seed=1), "secure": True}),
    ],
)
def test_processes_equal_the_simulation_and_open_only_their_own_data(
    method, ranks, options, tmp_path
):
    expected, rounds, _, outputs, epsilon = party(0, None, method, options)
    for rank, found in enumerate(results(run_ranks(party, ranks, tmp_path, method, options))):
        own = [rank - (ranks - 3)] if rank >= ranks - 3 else []
        assert torch.equal(found[0], expected)
        assert (found[1], found[2], found[4]) == (rounds, own, epsilon)
        torch.testing.assert_close(found[3], {k: outputs[k] for k in own} if rank else outputs)


def test_a_simulations_folder_resumes_in_processes(tmp_path):
    trained("SCAFFOLD", folder=tmp_path, rounds=2)
    found = results(run_ranks(party, 3, tmp_path, "SCAFFOLD", {"folder": tmp_path}))
    assert all(torch.equal(each[0], weights(trained("SCAFFOLD"))) for each in found)


SOCKETS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_channel.py"))


def over_sockets(rank, size, connections):
    transport = SOCKETS["SocketTransport"](rank, size)
    transport.connections = connections
    found = party(rank, None, "SCAFFOLD", {"secure": True, "transport": transport})
    assert not torch.distributed.is_initialized()
    assert {connection.fileno() for connection in connections.values()} == {-1}
    return found[0].tolist(), found[2]


@pytest.mark.parametrize("ranks", [3, 4])
def test_a_users_own_transport_gives_the_simulations_result(ranks):
    transports = SOCKETS["connected_transports"](ranks)
    with ProcessPoolExecutor(ranks, CONTEXT) as pool:
        jobs = [pool.submit(over_sockets, t.rank, t.size, t.connections) for t in transports]
        found, opened = zip(*(job.result(HANG_SECONDS) for job in jobs), strict=True)
    for transport in transports:
        transport.close()
    assert list(found) == [weights(trained("SCAFFOLD", secure=True)).tolist()] * ranks
    assert opened[-3:] == ([0], [1], [2])
    with pytest.raises(ValueError, match="distributed is False"):
        federation(transport=transports[0], distributed=False)


class Doomed(TensorDataset):
    """It fails in the second round."""

    def __init__(self, fate):
        super().__init__(*dataset(2, SIZES[2]).tensors)
        self.fate, self.reads = fate, 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads > 15:
            if isinstance(self.fate, Exception):
                raise self.fate
            os.kill(os.getpid(), self.fate)
        return super().__getitem__(index)


def with_dropout(rank, _, fate, secure):
    datasets = [dataset(0, SIZES[0]), dataset(1, SIZES[1]), Doomed(fate)]
    timeout = 8 if fate == signal.SIGSTOP else 60
    with federation("SCAFFOLD", datasets=datasets, secure=secure, timeout=timeout) as run:
        return [round.clients for round in run.run()], weights(run)


@pytest.mark.parametrize(
    ("fate", "secure"),
    [(signal.SIGKILL, True), (signal.SIGSTOP, False), (KeyError("a name"), True)],
)
def test_a_dropout_costs_one_round(fate, secure, tmp_path):
    with pytest.warns(UserWarning, match="client 2 has dropped out"):
        _, expected = with_dropout(0, None, PeerError("gone"), secure)
    outcomes = run_ranks(with_dropout, 3, tmp_path, fate, secure, absent=[2])
    for cohorts, found in results(outcomes):
        assert cohorts == [[0, 1, 2], [0, 1], [0, 1], [0, 1]]
        assert torch.equal(found, expected)
    (warning,) = outcomes[0]["warnings"]
    assert "client 2 has dropped out" in warning
    assert "a name" not in warning


@pytest.mark.parametrize("when", ["loading", "training"])
def test_the_server_does_not_quote_its_own_clients_error(when):
    def load():
        data = Failing(*dataset(0, SIZES[0]).tensors)
        data.error = KeyError("a name")
        return data if when == "training" else data[0]

    def run(transport):
        datasets = [load, dataset(1, SIZES[1])]
        list(federation("FedAvg", datasets=datasets, transport=transport, timeout=60).run())

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(run, transport) for transport in SOCKETS["connected_transports"](2)]
        own, other = (job.exception(HANG_SECONDS) for job in jobs)
    assert repr(own) == "KeyError('a name')"
    assert str(other) == "the server has stopped: it raised KeyError"


def disagreeing(rank, _):
    federation(privacy=Privacy("record", 1 + (rank == 2), 1e-5), timeout=60)


def test_all_are_told_of_a_disagreement(tmp_path):
    for outcome in run_ranks(disagreeing, 3, tmp_path).values():
        assert "the server and client 2 disagree on the privacy" in outcome["error"]


def test_a_wrong_number_of_processes(tmp_path):
    for outcome in run_ranks(disagreeing, 2, tmp_path).values():
        assert "2 ranks are running, for [3] clients" in outcome["error"]


def with_dying_server(rank, _):
    for _ in federation(timeout=60).run():
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def test_clients_stop_when_the_server_dies(tmp_path):
    for outcome in run_ranks(with_dying_server, 3, tmp_path, absent=[0]).values():
        assert "the server has stopped" in outcome["error"]


def with_server_dying_after_the_uploads(rank, _, unit):
    run = federation("FedAvg", privacy=Privacy(unit, 1, 1e-5), batch_size=99, timeout=60)
    if rank == 0:
        run._driver._update.apply = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerError, match="the server has stopped"):
        list(run.run())
    return run.guarantee.epsilon


@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_clients_guarantee_counts_a_round_that_the_server_never_finished(unit, tmp_path):
    outcomes = run_ranks(with_server_dying_after_the_uploads, 3, tmp_path, unit, absent=[0])
    one_round = privacy.epsilon(privacy.calibrate(1, 4, 1e-5), 1, 1e-5)
    assert results(outcomes) == pytest.approx([one_round] * 2)
