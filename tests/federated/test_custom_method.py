"""A method that is defined outside the package."""

import math
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from fastkl import PeerError, federated, privacy
from fastkl.federated import FedAlign, FedAvg, FedNova, FedProx, Method, PaperPrivacy, Privacy
from tests.comm.ranks import results, run_ranks
from tests.federated.federations import (
    HEAVIEST,
    WHOLE,
    ZEROS,
    Failing,
    dataset,
    federation,
    linear_run,
    scalar_run,
    trained,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:with .* clients")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "custom_method.py")
FedDyn = runpy.run_path(EXAMPLE)["FedDyn"]
RECORD, CLIENT = Privacy("record", 1, 1e-5), Privacy("client", 1, 1e-5)


def method(*bases, **hooks):
    return type("Mine", bases or (Method,), hooks)()


def declaring(*names):
    return lambda self, privacy: names


def test_the_example_learns(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert float(capsys.readouterr().out.removeprefix("accuracy ")) > 0.95


def test_the_example_by_hand():
    # The client moves by 0.1, and the server by that and by the drift of 0.1. From 0.2 the gradient
    # is (0.2 − 1) + 2·0.1, so the client moves by 0.06, and the drift becomes 0.16.
    assert scalar_run(FedDyn(2), [(1, 1, 1)]) == pytest.approx(0.2)
    assert scalar_run(FedDyn(2), [(1, 1, 1)], rounds=2) == pytest.approx(0.2 + 0.06 + 0.16)


@pytest.mark.parametrize("participation", [1, 0.5])
def test_the_example_reaches_the_optimum_that_fedavg_misses(participation):
    sites, optimum = [(6, 1, 1), (3, 2, -4)], (6 * 1 - 3 * 8) / (6 + 3 * 4)
    found = scalar_run(FedDyn(2), sites, rounds=120, participation=participation)
    assert found == pytest.approx(optimum, abs=1e-5)


class Unruly(Method):
    """It changes all its state in place, spoils its copy of the shared state, and draws numbers."""

    def __init__(self, keep=0.8):
        self.keep = keep

    def correction(self, context):
        scale = 1 + torch.rand(()) * context.shared.get("scales", [0])[-1]
        context.shared.setdefault("scales", []).append(100)

        def jitter(gradients, params):
            gradients[0].mul_(scale + torch.rand(()))

        return jitter

    def upload(self, context, change):
        unsent = context.memory.setdefault("unsent", torch.zeros_like(change)).add_(change)
        sent = unsent * (torch.rand_like(change) < self.keep)
        unsent.sub_(sent)
        return torch.cat([sent, sent.norm()[None]])

    def upload_length(self, parameters):
        return parameters + 1

    def update_server_state(self, context, mean):
        context.shared.setdefault("scales", []).append(float(mean[-1]))
        velocity = context.memory.setdefault("velocity", torch.zeros_like(context.start))
        return velocity.mul_(torch.rand(())).add_(mean[:-1])

    def releases(self, privacy):
        return ["upload"]


def party(rank, _, name, options):
    method = {"FedDyn": FedDyn, "Unruly": Unruly, "FedAvg": FedAvg}[name]()
    with federation(method, timeout=60, participation=0.7, **options) as run:
        list(run.run())
        return weights(run)


@pytest.mark.parametrize(("method", "ranks"), [("FedDyn", 3), ("Unruly", 4)])
def test_a_simulation_a_resume_and_processes_agree(method, ranks, tmp_path):
    before = torch.get_rng_state()
    expected = party(0, None, method, {})
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(expected, party(0, None, "FedAvg", {}))
    party(0, None, method, {"folder": tmp_path, "rounds": 1})
    party(0, None, method, {"folder": tmp_path, "rounds": 2})
    for found in results(run_ranks(party, ranks, tmp_path, method, {"folder": tmp_path})):
        assert torch.equal(found, expected)


def test_a_resume_with_other_hyperparameters_is_refused(tmp_path):
    trained(Unruly(0.8), folder=tmp_path, rounds=1)
    with pytest.raises(ValueError, match=r"disagree on the method.*0\.5.*0\.8"):
        federation(Unruly(0.5), folder=tmp_path)


def test_the_memory_of_a_round_that_is_repeated_is_forgotten():
    datasets = [dataset(0, 9), dataset(1, 9), Failing(*dataset(2, 9).tensors)]
    datasets[2].error = PeerError("its disk is gone")
    with pytest.warns(UserWarning, match="client 2 has dropped out"):
        run = trained(Unruly(), datasets=datasets, secure=True)
    assert torch.equal(weights(run), weights(trained(Unruly(), datasets=datasets[:2], secure=True)))


def test_a_hyperparameter_named_rho_holds_no_data_back():
    assert torch.equal(weights(trained(method(rho=0.5))), weights(trained("FedAvg")))


def keeping(where, key, value):
    def update_server_state(self, context, mean):
        getattr(context, where)[key] = value
        return mean

    return {"update_server_state": update_server_state}


def counting(self, context, vector):
    self.calls = getattr(self, "calls", 0) + 1
    return vector


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"upload": lambda *_: None}, "Mine.upload must return a floating-point tensor, not None"),
        ({"upload": lambda _, __, change: change[1:]}, r"\[178\], not \[179\]: override upload_l"),
        ({"update_server_state": lambda *_: None}, "update_server_state must return"),
        ({"update_server_state": lambda _, __, mean: mean[:1]}, r"shape \[1\], not \[179\]"),
        ({"update_server_state": lambda _, __, mean: mean * math.nan}, "not finite"),
        ({"correction": lambda *_: lambda grads, _: [2 * g for g in grads]}, "in place"),
        (keeping("memory", "a", [np.ones(2)]), r"memory\['a'\]\[0\] is a ndarray"),
        (keeping("shared", "a", {1: 2}), "dicts with string keys"),
        (keeping("shared", "roster", 1), "reserved"),
        ({"upload": counting}, "keep state in context.memory"),
        ({"update_server_state": counting}, "keep state in context.memory"),
    ],
)
def test_a_mistake_in_a_hook_is_named_and_changes_no_weight(hooks, message):
    model = federation().model
    with pytest.raises((TypeError, ValueError, RuntimeError, FloatingPointError), match=message):
        trained(method(**hooks), model=model)
    torch.testing.assert_close(model.state_dict(), federation().model.state_dict(), atol=0, rtol=0)


class Doubling:
    def upload(self, context, change):
        return 2 * change


@pytest.mark.parametrize("protection", [RECORD, CLIENT, PaperPrivacy(1, 1e-5)])
@pytest.mark.parametrize(
    ("mine", "message"),
    [
        (method(), "Mine does not declare its releases"),
        (method(FedAvg, upload=Doubling.upload), "overrides upload, so .* FedAvg declares"),
        (method(Doubling, FedProx), "overrides upload"),
        (method(FedProx, FedNova), "overrides upload"),
        (method(FedProx, correction=lambda *_: None), "overrides correction"),
        (method(FedAlign, client_statistics=lambda *_: None), "overrides client_statistics"),
        (method(FedAlign, training_inputs=lambda *_: None), "overrides training_inputs"),
        (method(FedAlign, _public_target=lambda *_: None), "overrides _public_target"),
        (method(releases=declaring()), 'must return a list with "upload"'),
        (method(releases=lambda *_: "upload"), 'must return a list with "upload"'),
        (method(releases=declaring("upload", "upload")), "twice"),
        (method(releases=declaring("upload", "loss")), r"\['loss'\], which nothing would noise"),
    ],
)
def test_privacy_is_refused_without_a_true_declaration(mine, message, protection, tmp_path):
    with pytest.raises(ValueError, match=message):
        federation(mine, privacy=protection, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_hook_that_is_set_on_the_instance_voids_the_declaration():
    mine = Unruly()
    mine.upload = lambda context, change: change
    with pytest.raises(ValueError, match="overrides upload"):
        federation(mine, privacy=RECORD)


@dataclass(frozen=True)
class Halved(FedProx):
    share: float = 0.5

    def update_server_state(self, context, mean):
        return self.share * mean


def test_a_declaration_is_inherited_when_only_the_servers_update_changes():
    protection = Privacy("client", 1, 1e-5, seed=0)
    halved, guarantee = linear_run(ZEROS, protection, method=Halved())
    assert torch.equal(2 * halved, linear_run(ZEROS, protection)[0])
    assert guarantee.epsilon == pytest.approx(1)


def exact_moments(self, context):
    return federated.Moments.of(context.images).stacked().flatten()


@pytest.mark.parametrize(
    ("protection", "hooks", "message"),
    [
        (RECORD, {"releases": declaring("upload", "histogram")}, "asks for 'chebyshev'"),
        (RECORD, {"releases": declaring("upload", "chebyshev")}, "asks for 'histogram'"),
        (RECORD, {"releases": declaring("upload", "chebyshev", "histogram", "x")}, "never rel"),
        (RECORD, {"client_statistics": exact_moments}, "only through bounded_mean"),
        (CLIENT, {"client_statistics": exact_moments}, r"statistics \[\], but sends some"),
        (CLIENT, {"releases": declaring("upload", "chebyshev")}, "but sends none"),
        (CLIENT, {"releases": declaring("upload", "a", "b")}, "nothing would noise"),
    ],
)
def test_statistics_must_be_those_that_were_declared(protection, hooks, message):
    mine = method(FedAlign, **{"releases": FedAlign.releases, **hooks})
    with pytest.raises(ValueError, match=message):
        trained(mine, privacy=protection, **WHOLE)


@pytest.mark.parametrize("protection", [RECORD, CLIENT])
@pytest.mark.parametrize("mine", [Unruly(), FedAlign(), FedAlign(target="released")])
def test_the_ledger_holds_what_was_declared(mine, protection):
    run = trained(mine, privacy=protection, rounds=1, **WHOLE)
    counts = {sum(count for *_, count in charged) for charged in run._state.spent.values()}
    assert counts == {len(run._state.method.releases(protection))}
    assert run.guarantee.epsilon == pytest.approx(1)


@pytest.mark.parametrize("options", [{}, {"secure": True}, {"participation": 0.01}])
def test_at_client_level_all_of_an_upload_is_clipped_and_noised(options):
    """At the lowest participation, this seed's cohort is empty."""
    seen = []

    def update_server_state(self, context, mean):
        seen.append((mean[len(context.start) :], context.cohort_share))
        return mean[: len(context.start)]

    mine = method(
        upload=lambda _, __, change: torch.cat([change, torch.full_like(change, 1e6)]),
        upload_length=lambda _, parameters: 2 * parameters,
        update_server_state=update_server_state,
        releases=declaring("upload"),
    )
    linear_run(ZEROS, Privacy("client", 1, 1e-5, colluding=0, seed=0), method=mine, **options)
    ((extra, share),), rate = seen, options.get("participation", 1)
    deviation = privacy.calibrate(1, 1, 1e-5, sampling_rate=rate) * HEAVIEST / rate
    assert (len(extra), share) == (20_000, pytest.approx(rate))
    assert extra.square().mean().sqrt() == pytest.approx(deviation, rel=0.03)


def test_at_record_level_a_hooks_random_numbers_say_nothing_of_the_secret_stream():
    def draws(seed):
        seen = []
        mine = method(
            correction=lambda *_: lambda *_: seen.append(float(torch.rand(()))),
            upload=lambda _, __, change: seen.append(float(torch.rand(()))) or change,
            releases=declaring("upload"),
        )
        trained(mine, privacy=Privacy("record", 1, 1e-5, seed=seed), rounds=1, **WHOLE)
        return seen

    assert draws(0) == draws(1)
    assert len(set(draws(0))) == 6
