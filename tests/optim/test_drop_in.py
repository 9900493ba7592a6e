"""What users expect of any torch optimizer."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import fastkl
from fastkl.topology import ring
from tests.helpers import (
    GOSSIP,
    OPTIMIZERS,
    Network,
    assert_identical,
    backward,
    flat,
    small_model,
    snapshot,
    train,
)

every_rule = pytest.mark.parametrize("name", OPTIMIZERS)


def beside_adamw(target, params=nn.Module.parameters, **options):
    """KLAdam and AdamW, each with a float64 model."""
    models = [small_model().to(target.device, torch.float64) for _ in range(2)]
    options = {"lr": 0.01, "weight_decay": 0.1, **options}
    ours = fastkl.KLAdam(params(models[0]), backend=target.backend, **copy.deepcopy(options))
    return (models[0], ours), (models[1], torch.optim.AdamW(params(models[1]), **options))


def assert_same_weights(pairs):
    torch.testing.assert_close(*(flat(model) for model, _ in pairs), rtol=0, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"betas": (0.0, 0.5), "eps": 0.1}])
def test_alone_it_follows_adamw(options, target):
    pairs = beside_adamw(target, **options)
    for pair in pairs:
        train(*pair, 6)
    assert_same_weights(pairs)
    assert pairs[0][1].backend == target.backend


@pytest.mark.parametrize("name", ["sgd", "sgp", "tracking"])
def test_alone_the_sgd_family_follows_sgd(name):
    models = [small_model().double() for _ in range(2)]
    rules = OPTIMIZERS[name], torch.optim.SGD
    pairs = [
        (model, rule(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1))
        for model, rule in zip(models, rules, strict=True)
    ]
    for pair in pairs:
        train(*pair, 20)
    assert_same_weights(pairs)


def test_groups_names_and_empty_groups(target):
    def groups(model):
        return [
            {"params": model[0].named_parameters(), "lr": 0.1, "betas": (0.5, 0.9)},
            {"params": model[2].named_parameters(), "weight_decay": 0.0, "maximize": True},
        ]

    def with_empty(model):
        return [{"params": []}, {"params": model.parameters()}]

    for params in (groups, with_empty):
        pairs = beside_adamw(target, params)
        for pair in pairs:
            train(*pair, 3)
        assert_same_weights(pairs)


def test_a_group_can_be_added_later(target):
    pairs = beside_adamw(target, lambda model: [{"params": []}])
    for model, optimizer in pairs:
        optimizer.step()
        for layer in (0, 2):
            model.zero_grad()
            optimizer.add_param_group({"params": model[layer].parameters(), "lr": 0.03})
            train(model, optimizer, 2)
    assert_same_weights(pairs)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=12),
        lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=3),
        lambda o: schedulers.CosineAnnealingLR(o, 5),
        lambda o: schedulers.LinearLR(o, 1.0, 0.0, total_iters=7),
        lambda o: schedulers.LambdaLR(o, lambda step: step % 2),
    ],
)
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01, dtype=torch.float64)])
def test_schedulers(schedule, lr):
    pairs = beside_adamw(type("Cpu", (), {"backend": "cpu", "device": "cpu"}), lr=lr)
    for model, optimizer in pairs:
        scheduler = schedule(optimizer)
        for step in range(10):
            train(model, optimizer, 1, step)
            scheduler.step()
    assert_same_weights(pairs)


@every_rule
def test_a_learning_rate_of_zero_is_safe(name):
    network = Network(name, ring(3)).run(3)
    for lr in (0.0, 0.02):
        for optimizer in network.optimizers:
            optimizer.param_groups[0]["lr"] = lr
        assert network.run(3).weights().abs().max() < 2


@every_rule
def test_zero_grad_either_way_and_gradients_are_not_written(name):
    results = []
    for owner, set_to_none in [(0, True), (0, False), (1, True), (1, False)]:
        network = Network(name, ring(3))
        for step in range(4):
            for client, pair in enumerate(zip(network.models, network.optimizers, strict=True)):
                backward(pair[0], 10 * client + step)
                grads = [param.grad.clone() for param in pair[0].parameters()]
                pair[1].step()
                assert_identical([param.grad for param in pair[0].parameters()], grads)
                pair[owner].zero_grad(set_to_none=set_to_none)
        results.append(network.weights())
    assert_identical(results, results[:1] * 4)


@every_rule
def test_zero_grad_frees_the_gradients(name):
    network = Network(name, ring(2)).run(2)
    gradient = weakref.ref(network.models[0][0].weight.grad)
    network.optimizers[0].state_dict()
    network.optimizers[0].zero_grad()
    assert gradient() is None


def test_a_missing_gradient_skips_the_update_and_the_count(target):
    pairs = beside_adamw(target)
    for model, optimizer in pairs:
        for step in range(4):
            optimizer.zero_grad()
            backward(model, step)
            if step % 2 == 0:
                model[0].bias.grad = None
            optimizer.step()
        assert [int(state["step"]) for state in optimizer.state.values()].count(2) == 1
    assert_same_weights(pairs)


@pytest.mark.parametrize("name", GOSSIP)
def test_without_a_gradient_it_mixes_and_frozen_it_stays(name):
    network = Network(name, ring(3))
    model, optimizer = network.models[0], network.optimizers[0]
    model[0].weight.requires_grad_(False)
    optimizer.register_step_pre_hook(lambda *_: setattr(model[2].bias, "grad", None))
    frozen, idle = model[0].weight.clone(), model[2].bias.clone()
    network.run(5)
    assert torch.equal(model[0].weight, frozen)
    assert (model[2].bias != idle).all()
    assert optimizer.state[model[2].bias]["step"] == 0
    assert network.weights().abs().max() < 2


def test_a_tied_weight_listed_twice_is_stepped_once():
    once, twice = (nn.Parameter(torch.ones(3)) for _ in range(2))
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizers = fastkl.KLAdam([once]), fastkl.KLAdam([twice, twice])
    for param, optimizer in zip((once, twice), optimizers, strict=True):
        param.grad = torch.ones(3)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(once, twice)


@every_rule
def test_a_closure_and_each_hook_run_once(name):
    network = Network(name, ring(1))
    model, optimizer, calls = network.models[0], network.optimizers[0], []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with torch.no_grad():
        loss = optimizer.step(lambda: (calls.append("closure"), backward(model, 0))[1])
    assert calls == ["before", "closure", "after"]
    assert loss == backward(small_model(), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_below_a_16_bit_weights_resolution_add_up(dtype, target):
    param = nn.Parameter(torch.ones(5, dtype=dtype, device=target.device))
    optimizer = fastkl.KLAdam([param], lr=2**-13, backend=target.backend)
    param.grad = torch.ones_like(param)
    for _ in range(32):
        optimizer.step()
    assert (param == 1 - 2**-8).all()
    assert optimizer.state[param]["exp_avg"].dtype == torch.float32


def test_an_overwritten_16_bit_weight_forgets_its_residual(target):
    param = nn.Parameter(torch.full((5,), 100.0, dtype=torch.bfloat16, device=target.device))
    optimizer = fastkl.KLAdam([param], lr=0.1, backend=target.backend)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data.zero_()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert not param.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(small_model(1).state_dict()),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data * 2),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data.T.contiguous().T),
    ],
)
def test_weights_changed_after_construction_are_the_ones_used(change, target):
    pairs = beside_adamw(target)
    for model, optimizer in pairs:
        train(model, optimizer, 2)
        change(model)
        train(model, optimizer, 2)
    assert_same_weights(pairs)


@every_rule
def test_models_converted_after_construction(name):
    early = Network(name, ring(3))
    for model in early.models:
        model.double()
    late = Network(name, ring(3)).run(3)
    for model in late.models:
        model.double()
    assert early.run(8).weights().dtype == late.run(5).weights().dtype == torch.float64
    # A rule that mixes first skips the one round whose messages were float32.
    torch.testing.assert_close(early.weights(), late.weights(), rtol=0, atol=0.05)


def test_clients_may_differ_in_memory_format():
    plain, mixed = Network("expectation", ring(3)), Network("expectation", ring(3))
    weight = mixed.models[1][0].weight
    weight.data = weight.data.T.contiguous().T
    torch.testing.assert_close(plain.run(5).weights(), mixed.run(5).weights())


def test_state_that_a_user_replaces_or_clears_is_the_state_used(target):
    pairs = beside_adamw(target)
    for model, optimizer in pairs:
        train(model, optimizer, 2)
        state = optimizer.state[model[0].weight]
        state["exp_avg"] = state["exp_avg"] * 3
        del optimizer.state[model[2].bias]
        train(model, optimizer, 2)
    assert_same_weights(pairs)


def test_a_stale_backward_pass_raises(target):
    model, optimizer = beside_adamw(target)[0]
    backward(model, 0)
    stale = model[0].weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_rule
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_lone_optimizer_can_be_copied(name, clone):
    model = small_model()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
    schedulers.StepLR(optimizer, 100)
    train(model, optimizer, 3)
    twin = clone((model, optimizer))
    train(*twin, 3)
    train(model, optimizer, 3)
    assert_identical(snapshot(*twin), snapshot(model, optimizer))


def test_an_optimizer_with_a_peer_says_why_it_cannot_be_copied():
    with pytest.raises(TypeError, match=r"save optimizer\.state_dict\(\) instead"):
        copy.deepcopy(Network("qgm", ring(2)).optimizers[0])


def test_safetensors_saves_one_client_alone(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    network = Network("expectation", ring(3)).run(2)
    safetensors.save_model(network.models[1], tmp_path / "model")
    safetensors.load_model(loaded := small_model(5), tmp_path / "model")
    assert torch.equal(flat(loaded), flat(network.models[1]))


def test_a_compiled_model_and_a_compiled_step():
    plain, model = small_model(), small_model()
    train(plain, fastkl.KLAdam(plain.parameters()), 3)
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = fastkl.KLAdam(compiled.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for seed in range(3):
        optimizer.zero_grad()
        backward(compiled, seed)
        step()
    torch.testing.assert_close(flat(model), flat(plain))


@every_rule
@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_overflow_is_a_step_without_gradients(name, unscale_first):
    scaled, plain = Network(name, ring(3)), Network(name, ring(3))
    scalers = [torch.amp.GradScaler("cpu", init_scale=256.0) for _ in range(3)]
    for step in range(5):
        for client, scaler in enumerate(scalers):
            overflows = (step, client) == (2, 1)
            model, optimizer = scaled.models[client], scaled.optimizers[client]
            optimizer.zero_grad()
            loss = model(torch.full((5,), client + 0.5)).square().sum()
            scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            plain.optimizers[client].zero_grad()
            if not overflows:
                plain.models[client](torch.full((5,), client + 0.5)).square().sum().backward()
            plain.optimizers[client].step()
    assert scalers[1].get_scale() == 128
    assert_identical(scaled.weights(), plain.weights())


def test_found_inf_may_be_an_int_and_grad_scale_none(target):
    model, optimizer = beside_adamw(target)[0]
    before = snapshot(model, optimizer)
    backward(model, 0)
    optimizer.grad_scale, optimizer.found_inf = None, 1
    optimizer.step()
    assert_identical(snapshot(model, optimizer), before)
    optimizer.found_inf = 0
    optimizer.step()
    assert (flat(model) != before["weights"]).all()


@every_rule
def test_a_step_allocates_nothing_that_grows_with_the_model(name):
    params = [nn.Parameter(torch.zeros(100_000)) for _ in range(3)]
    peers = fastkl.simulate(ring(3), [5, 5, 5])
    optimizers = [OPTIMIZERS[name]([p], peer=peer) for p, peer in zip(params, peers, strict=True)]
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = torch.randn_like(param)
        optimizer.step()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        for optimizer in optimizers * 2:
            optimizer.step()
        torch.empty(1000, dtype=torch.uint8)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 1000
