import pytest
import torch
from torch import nn

import fastkl
from fastkl import PeerError
from fastkl.topology import ring, tree
from tests.helpers import (
    GOSSIP,
    OPTIMIZERS,
    Network,
    assert_identical,
    backward,
    small_model,
    snapshot,
)

every_rule = pytest.mark.parametrize("name", OPTIMIZERS)
SURVIVORS = [name for name in GOSSIP if name not in ("corrected", "tracking")]


@every_rule
def test_stepping_twice_is_refused_and_changes_nothing(name):
    network = Network(name, ring(5)).run(2).run(1, [0, 1, 3, 4])
    with pytest.raises(PeerError, match=r"client 2 has not taken its step.*peer\.batches") as error:
        network.step(0)
    assert error.value.rank == 2
    assert_identical(network.run(1, [2]).run(2).weights(), Network(name, ring(5)).run(5).weights())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda peer: fastkl.KLAdam(small_model(1).parameters(), peer=peer), "different weights"),
        (lambda peer: fastkl.QGM(small_model().parameters(), peer=peer), "QGM against KLAdam"),
        (lambda peer: fastkl.KLAdam(nn.Linear(5, 8).parameters(), peer=peer), r"\(8, 5\) against"),
        (
            lambda p: fastkl.KLAdam(small_model().parameters(), peer=p, precision_every=2),
            "2 against",
        ),
    ],
)
def test_clients_that_disagree_are_told_in_the_first_round(second, message):
    peers = fastkl.simulate(ring(2), [1, 1])
    optimizers = fastkl.KLAdam(small_model().parameters(), peer=peers[0]), second(peers[1])
    optimizers[0].step()
    with pytest.raises(ValueError, match=f"clients 1 and 0 .*{message}"):
        optimizers[1].step()


def test_weights_copied_after_the_optimizer_was_built_count_as_initial():
    network = Network("expectation", ring(3))
    for model in network.models:
        model.load_state_dict(small_model(3).state_dict())
    assert network.run(2).optimizers[2].steps == 2


@pytest.mark.parametrize("name", GOSSIP)
def test_every_client_may_add_a_group_between_rounds(name):
    network = Network(name, ring(3)).run(3)
    extras = [nn.Parameter(torch.full((20,), float(client))) for client in range(3)]
    for optimizer, extra in zip(network.optimizers, extras, strict=True):
        optimizer.add_param_group({"params": [extra]})
    network.run(40)
    torch.testing.assert_close(torch.stack(extras), torch.ones(3, 20), rtol=0, atol=0.01)


def test_a_peer_serves_its_newest_optimizer():
    network = Network("qgm", ring(1))
    fastkl.QGM(small_model().parameters(), peer=network.peers[0]).step()
    with pytest.raises(RuntimeError, match="given to a newer optimizer"):
        network.step(0)


def test_a_model_converted_in_the_middle_of_a_round_is_refused():
    network = Network("qgm", ring(2)).run(1, [0])
    network.models[0].half()
    with pytest.raises(RuntimeError, match="in the middle of a round"):
        network.step(1)


@every_rule
def test_what_a_loop_does_after_a_step_does_not_reach_the_rest_of_the_round(name):
    busy, plain = Network(name, ring(3)), Network(name, ring(3))
    for client in [0, 1, 2] * 3:
        optimizer = busy.optimizers[client]
        optimizer.param_groups[0]["lr"] = torch.tensor(0.02, dtype=torch.float64)
        busy.step(client)
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"].zero_()
        assert optimizer.state_bytes > 0
    assert_identical(busy.weights(), plain.run(3).weights())


def poison(network, client):
    backward(network.models[client], 0)
    network.models[client][0].weight.data[0, 0] = torch.nan


@every_rule
def test_a_client_that_turns_nan_is_named_and_poisons_no_one(name):
    network = Network(name, ring(4)).run(2)
    poison(network, 2)
    with pytest.raises(PeerError, match=r"client 2 .*not finite") as error:
        network.run(2)
    assert error.value.rank == 2
    assert network.weights()[[0, 1, 3]].isfinite().all()
    for client in (0, 1, 3):
        state = network.optimizers[client].state_dict()["state"]
        assert all(t.isfinite().all() for entries in state.values() for t in entries.values())


@pytest.mark.parametrize("name", ["expectation", "qgm"])
@pytest.mark.parametrize(
    ("fault", "message"), [(lambda p: p.kill(), "client 2 is dead"), (lambda p: p.cut(1), "is cut")]
)
def test_a_fault_raises_by_default_with_state_fit_to_save(name, fault, message):
    network = Network(name, ring(4)).run(2)
    fault(network.peers[2])
    before = snapshot(network.models[1], network.optimizers[1])
    alive = [0, 1, 3] if "dead" in message else [1, 0, 2, 3]
    with pytest.raises(PeerError, match=message) as error:
        network.run(1, alive)
    assert error.value.rank == 2
    after = snapshot(network.models[1], network.optimizers[1])
    if name == "expectation":
        assert_identical(after, before)
    assert network.optimizers[1].steps == (2 if name == "expectation" else 3)


def settle(network, clients):
    """Rounds without gradients, which only mix."""
    for _ in range(150):
        for client in clients:
            network.optimizers[client].zero_grad()
            network.optimizers[client].step()
    return network.weights()


@pytest.mark.parametrize("name", SURVIVORS)
@pytest.mark.parametrize("fault", ["dead", "nan", "cut"])
def test_survivors_go_on_and_still_agree(name, fault):
    network = Network(name, ring(5), "continue").run(2)
    {"dead": network.peers[2].kill, "nan": lambda: poison(network, 2)}.get(
        fault, lambda: network.peers[2].cut(1)
    )()
    stepping = [0, 1, 3, 4] if fault == "dead" else range(5)
    with pytest.warns(UserWarning, match="goes on without|has split") as caught:
        network.run(5, stepping)
    assert any("client 1 goes on without 2" in str(warning.message) for warning in caught)
    assert network.peers[1].lost == {2}
    weights = settle(network, stepping)[[0, 1, 3, 4]]
    torch.testing.assert_close(weights, weights[:1].expand(4, -1), rtol=0, atol=1e-4)


def test_a_lost_link_keeps_the_mean_and_the_parts_are_warned():
    network = Network("sgd", tree(7), "continue").run(3)
    before = network.weights()
    network.peers[0].cut(1)
    with pytest.warns(UserWarning, match="goes on without|has split") as caught:
        after = settle(network, range(7))
    assert any("clients [1, 3, 4] go on apart" in str(warning.message) for warning in caught)
    for part in ([1, 3, 4], [0, 2, 5, 6]):
        torch.testing.assert_close(after[part], before[part].mean(0).expand(len(part), -1))


def test_batches_make_unequal_loaders_finish_together():
    peers = fastkl.simulate(ring(2))
    streams = [peer.batches(range(n)) for peer, n in zip(peers, (3, 7), strict=True)]
    assert list(map(list, streams)) == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4]]
    assert list(peers[0].batches("ab", 3)) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fastkl.simulate(3), "graph must come from fastkl.topology"),
        (lambda: fastkl.simulate(ring(3), [1, 2]), "3 clients, but samples has 2"),
        (lambda: fastkl.simulate(ring(2), 5), "a count for each client"),
        (lambda: fastkl.simulate(ring(2), [1, -1]), r"samples\[1\] must be at least 0"),
        (lambda: fastkl.simulate(ring(2), [0, 0]), "no client has any samples"),
        (lambda: fastkl.simulate(ring(2), on_failure="ignore"), "on_failure must be one of"),
        (lambda: fastkl.simulate(ring(4))[0].cut(2), "not a neighbour"),
        (lambda: list(fastkl.simulate(ring(2))[0].batches([], 1)), "loader is empty"),
        (lambda: list(fastkl.simulate(ring(2))[0].batches([1])), "on every peer"),
        (lambda: fastkl.simulate(ring(2))[0].batches(iter([1])), "has no length"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        action()
