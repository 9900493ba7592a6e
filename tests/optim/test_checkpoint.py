import json

import numpy as np
import pytest
import torch

import fastkl
from fastkl.topology import exponential, ring, star
from tests.helpers import (
    OPTIMIZERS,
    Network,
    assert_identical,
    flat,
    restore,
    saved,
    shorten_warm_up,
    small_model,
    snapshot,
    train,
)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stop", [0, 1, 6, 7])
@pytest.mark.parametrize("options", [{}, {"gossip_every": 2, "message_dtype": torch.bfloat16}])
def test_a_network_resumes_bit_for_bit(name, stop, options, monkeypatch):
    shorten_warm_up(monkeypatch, 2)
    if name in ("expectation", "natural", "corrected"):
        options = {**options, "precision_every": 4}
    if name == "relay" and options:
        options = {"gossip_every": 2, "message_bits": 4}
    graph = star(4) if name in ("corrected", "sgp", "relay") else exponential(4)
    first = Network(name, graph, **options).run(stop)
    # The second has trained already, as when a run rolls back.
    second = restore(Network(name, graph, **options).run(3), first).run(6)
    first.run(6)
    assert_identical(second.weights(), first.weights())
    assert_identical(second.optimizers[1].state_dict(), first.optimizers[1].state_dict())


def test_bfloat16_parameters_keep_float32_state_and_resume(target):
    models = [small_model().to(target.device, torch.bfloat16) for _ in range(2)]
    first, second = (fastkl.KLAdam(m.parameters(), backend=target.backend) for m in models)
    train(models[0], first, 2)
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(saved(first.state_dict()))
    assert {t.dtype for state in second.state.values() for t in state.values()} == {torch.float32}
    train(models[0], first, 2)
    train(models[1], second, 2)
    assert_identical(snapshot(models[1], second), snapshot(models[0], first))


def test_a_checkpoint_shares_no_memory_and_holds_no_other_client():
    network = Network("expectation", ring(3)).run(2)
    optimizer = network.optimizers[0]
    optimizer.param_groups[0]["lr"] = torch.tensor(0.02)
    state = optimizer.state_dict()
    kept = saved(state)
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"].mul_(2)
    network.run(2)
    assert_identical(state, kept)
    stored = sum(t.untyped_storage().nbytes() for s in state["state"].values() for t in s.values())
    assert stored == 4 * (4 * len(flat(network.models[0])) + 4)


def test_numpy_hyperparameters_load_with_weights_only():
    optimizer = fastkl.KLAdam(small_model().parameters(), np.float64(0.5), (np.float32(0.5), 0.9))
    group = saved(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["betas"]) == (0.5, (0.5, 0.9))


def test_an_adamw_checkpoint_loads():
    models = [small_model().double() for _ in range(2)]
    adamw = torch.optim.AdamW(models[0].parameters(), lr=0.01)
    train(models[0], adamw, 3)
    models[1].load_state_dict(models[0].state_dict())
    ours = fastkl.KLAdam(models[1].parameters())
    ours.load_state_dict(saved(adamw.state_dict()))
    train(models[0], adamw, 3)
    train(models[1], ours, 3)
    torch.testing.assert_close(flat(models[1]), flat(models[0]), rtol=0, atol=1e-12)


def of_torch(rule, **options):
    model = small_model()
    optimizer = rule(model.parameters(), **options)
    train(model, optimizer, 1)
    return optimizer.state_dict()


def of_network(name="expectation", graph=None, client=0, **options):
    return Network(name, graph or ring(4), **options).run(2).optimizers[client].state_dict()


def edited(edit):
    state = of_network()
    edit(state)
    return state


def from_the_future(state):
    facts = json.loads(state["param_groups"][0]["fastkl"])
    state["param_groups"][0]["fastkl"] = json.dumps({**facts, "format": 99})


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: small_model().state_dict(), "not an optimizer's state_dict"),
        (lambda: fastkl.KLAdam(small_model()[0].parameters()).state_dict(), "another model"),
        (lambda: edited(lambda s: s["state"][3].update(exp_avg=torch.ones(9))), "another model"),
        (lambda: edited(lambda s: s["state"][3].pop("exp_avg")), "lacks .'exp_avg'. for param"),
        (lambda: edited(lambda s: s["state"][3].pop("sent")), "lacks sent for parameter 3"),
        (lambda: edited(lambda s: s["param_groups"][0].update(lr=-1)), "Invalid learning rate"),
        (lambda: edited(from_the_future), "format version 99"),
        (lambda: of_network("euclidean"), "for EuclideanAdam, not KLAdam"),
        (lambda: of_network("natural"), "geometry 'natural', not 'expectation'"),
        (lambda: of_network(graph=star(4)), r"another graph: star\(4\), not ring\(4\)"),
        (lambda: of_network(client=2), "client 2, not 0"),
        (lambda: of_network(gossip_every=2), "gossip_every 2, not 1"),
        (lambda: of_torch(torch.optim.SGD, momentum=0.9), "another algorithm"),
        (lambda: of_torch(torch.optim.RAdam), "not AdamW's"),
        (lambda: of_torch(torch.optim.AdamW, amsgrad=True), "amsgrad"),
        (lambda: of_torch(torch.optim.Adam, weight_decay=0.1), "coupled weight decay"),
    ],
)
def test_a_foreign_checkpoint_is_refused_and_changes_nothing(checkpoint, message):
    network = Network("expectation", ring(4)).run(3)
    with pytest.raises(ValueError, match=message):
        network.optimizers[0].load_state_dict(checkpoint())
    assert_identical(network.run(2).weights(), Network("expectation", ring(4)).run(5).weights())


def test_half_a_round_cannot_be_saved():
    network = Network("qgm", ring(3)).run(1, clients=[0])
    with pytest.raises(RuntimeError, match="save once all have stepped"):
        network.optimizers[0].state_dict()


def test_users_hooks_see_the_whole_checkpoint():
    optimizer, seen = Network("expectation", ring(2)).run(1).optimizers[0], []
    optimizer.register_state_dict_post_hook(lambda _, state: seen.append(set(state["state"][0])))
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [{"step", "exp_avg", "exp_avg_sq", "sent", "sent_moment"}, 4, 4]
