"""What a training script sees when members change."""

import math
import threading
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastkl
from fastkl import DivergenceError, PeerError, topology
from fastkl.comm import codec
from fastkl.network import RunFinished
from fastkl.network.gossip.meetings import Attendance, Verdict
from fastkl.network.gossip.membership import Membership
from fastkl.optim import stability
from tests.helpers import OPTIMIZERS, Quadratics, assert_identical, backward, flat
from tests.network.gossip.wires import (
    COORDINATOR,
    Fault,
    Killed,
    Run,
    new_model,
    simulation,
    through_the_wire,
)
from tests.network.support import PATIENCE, in_thread, until

pytestmark = pytest.mark.filterwarnings("ignore:site.* has (missed|left)")


class Absence:
    """Takes the last site away after one step, and has it back for a later one.

    The others wait for it there, so that no test depends on how fast it is.
    """

    def __init__(self, run, leaves, returns, how="kill"):
        self.run, self.leaves, self.returns, self.how = run, leaves, returns, how
        self.site, self.left, self.due = run.size - 1, False, threading.Event()

    def before_joining(self, site):
        if site == self.site and self.left:
            assert self.due.wait(PATIENCE)

    def after_step(self, peer, steps):
        if peer.site == self.site and steps == self.leaves and not self.left:
            self.left = True
            peer.uplink.disconnect()
            if self.how == "kill":
                raise Killed("kill")
            assert self.due.wait(PATIENCE)
        elif peer.site == 0 and steps == self.returns - 1:
            self.due.set()
            until(lambda: self.site in self.run.coordinator._membership._with("regroup"))


def scheduled(run, absence, give_scheduler=True):
    def script(site):
        absence.before_joining(site)
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            model.register_buffer("seen", torch.zeros(()))
            scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)
            peer.catch_up(model=model, **{"scheduler": scheduler} if give_scheduler else {})
            while optimizer.steps < run.total:
                run.step(peer, model, optimizer)
                model.seen += 1
                scheduler.step()
                absence.after_step(peer, optimizer.steps)
        return optimizer.param_groups[0]["lr"], scheduler.last_epoch, model.seen.item()

    return script


@pytest.mark.parametrize("how", ["kill", "cut"])
@pytest.mark.parametrize("name", ["relay", "corrected"])
def test_a_site_that_returns_has_the_step_the_schedule_and_the_buffers(name, how):
    run = Run(name, total=9, quorum=2)
    assert run.play(scheduled(run, Absence(run, 2, 6, how))) == [(0.005, 9, 9)] * 3
    assert [len(run.history[steps][0][1]) for steps in (1, 5, 9)] == [3, 2, 3]
    assert 2 not in run.history[5]
    # Inside step() it has only a gradient for weights that are long out of date.
    first = min(steps for steps in range(6, 10) if 2 in run.history[steps])
    assert (2 in run.gradients[first]) == (how == "kill")


def test_a_scheduler_that_would_stay_behind_is_refused_and_the_others_go_on():
    run = Run(total=9, quorum=2, linger=0)
    with pytest.warns(UserWarning, match="will not be able to return"):
        *others, refused = run.play(scheduled(run, Absence(run, 2, 6), give_scheduler=False))
    assert "must go on from step 6, but its scheduler would stay behind" in str(refused)
    assert others == [(0.005, 9, 9)] * 2


def test_training_pauses_below_the_quorum():
    run = Run(total=6)

    def script(site):
        if site == 2 and run.history:
            until(lambda: run.statuses[-1].paused)
            assert max(run.history) == 2
            return run.script(site)
        if site < 2:
            return run.script(site)
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            peer.catch_up(model=model)
            for _ in range(2):
                run.step(peer, model, optimizer)
            raise Killed("kill")

    expected = flat(fastkl.average(simulation("relay", topology.ring(3)).run(6).models))
    assert_identical(run.play(script), [expected] * 3)


def test_a_late_site_joins_and_learns_how_the_run_opened():
    run, counts = Run(total=6, quorum=2), []
    absence = Absence(run, 0, 3)
    absence.left = True

    def open_without_waiting():
        until(lambda: run.coordinator and run.coordinator._opens_at < math.inf)
        run.coordinator._opens_at = 0

    def script(site):
        absence.before_joining(site)
        if site == 0:  # As if the timeout had passed.
            hurry = in_thread(open_without_waiting)
        with run.join(site) as peer:
            assert site or hurry.result(PATIENCE) is None
            model, optimizer = run.build(peer)
            for _ in peer.batches_until("x", run.total):
                run.step(peer, model, optimizer)
                absence.after_step(peer, optimizer.steps)
            counts.append((peer.opening_counts, peer.sample_counts, peer.gather(site)))

    assert run.play(script) == [None] * 3
    everyone = {"site0": 0, "site1": 1, "site2": 2}
    assert counts == [({"site0": 10, "site1": 20}, (10, 20, 30), everyone)] * 3


@pytest.mark.parametrize(
    ("name", "reset"), [("corrected", ["correction", "carry"]), ("tracking", ["tracker"])]
)
def test_what_must_cancel_over_the_sites_still_does_after_a_change(name, reset):
    run = Run(name, 4, 12, quorum=3, linger=0)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            while optimizer.steps < run.total:
                run.step(peer, model, optimizer)
                if (site, optimizer.steps) == (3, 6):
                    raise Killed("lose")
        return optimizer

    *optimizers, _ = run.play(script)
    states = [next(iter(optimizer.state.values())) for optimizer in optimizers]
    for key in reset:
        parts = torch.stack([state[key] - state.get("last_gradient", 0) for state in states])
        assert parts.sum(0).norm() < 1e-4 * parts.norm()
    if name == "corrected":
        assert optimizers[0].constants == stability.derive(*topology.ring(3).laplacian_range)
        assert optimizers[0].constants != stability.derive(*topology.ring(4).laplacian_range)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lr"), [("corrected", 0.02), ("tracking", 0.01)])
def test_the_survivors_reach_their_own_pooled_optimum(name, lr):
    run, problem = Run(name, 4, 1500, quorum=3, linger=0), Quadratics(4)
    weights = problem.curvature[:3] * torch.tensor([[1], [2], [3]])
    optimum = (weights * problem.centre[:3]).sum(0) / weights.sum(0)

    def script(site):
        with run.join(site) as peer:
            x = nn.Parameter(torch.zeros(8, dtype=torch.float64))
            optimizer = OPTIMIZERS[name]([x], lr=lr, peer=peer)
            while optimizer.steps < run.total:
                optimizer.param_groups[0]["lr"] = lr * min(1, 2 - 2 * optimizer.steps / run.total)
                x.grad = problem.gradients(x.detach())[site]
                optimizer.step()
                if (site, optimizer.steps) == (3, 300):
                    raise Killed("lose")
        return x.detach()

    for x in run.play(script)[:3]:
        torch.testing.assert_close(x, optimum, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["relay", "corrected"])
def test_after_all_have_died_the_newest_checkpoint_of_any_site_is_resumed(name, tmp_path):
    def with_checkpoints(run, last_save):
        def script(site):
            with run.join(site) as peer:
                model, optimizer = run.build(peer)
                checkpoints = fastkl.Checkpoints(tmp_path, model, optimizer)
                start = checkpoints.resume()
                while optimizer.steps < run.total:
                    run.step(peer, model, optimizer)
                    if optimizer.steps <= last_save[site]:
                        checkpoints.save()
                return start, flat(model)

        return script

    # The files come from a smaller network, in which site 1 had another graph.
    first, second = Run(name, 2, 4), Run(name, 3, 6)
    first.play(with_checkpoints(first, [2, 4]))
    assert [file.name for file in sorted((tmp_path / "client-1").glob("*.pt"))] == [
        "step-3.pt",
        "step-4.pt",
    ]
    starts, weights = zip(*second.play(with_checkpoints(second, [6, 6, 6])), strict=True)
    assert starts == (4, 4, 4)
    assert (weights[0] - first.history[4][1][0]).abs().max() < 3 * 0.02
    assert name != "relay" or torch.equal(weights[0], weights[2])


def test_a_site_that_trains_something_else_is_refused_and_the_run_goes_on():
    run = Run(quorum=2, linger=0)

    def script(site):
        if site:
            return run.script(site)
        with run.join(site) as peer:
            model = new_model()
            fastkl.QGM(model.parameters(), peer=peer)
            peer.catch_up(model=model)

    refused, *others = run.play(script)
    assert "site0 and site1 disagree on the algorithm: QGM against RelayAdam" in str(refused)
    assert_identical(*others)


@pytest.mark.parametrize("copies", [False, True])
def test_initial_weights_are_checked_or_copied(copies):
    run = Run()

    def script(site):
        with run.join(site, copies_weights=copies) as peer:
            model, optimizer = run.build(peer)
            model[0].bias.data += site
            for _ in peer.batches(range(3 + site)):
                run.step(peer, model, optimizer)
            return flat(model)

    found = run.play(script)
    if copies:
        assert_identical(found, list(simulation("relay", topology.ring(3)).run(4).weights()))
    else:
        assert all("start from different weights" in str(e) for e in (*found, run.result))


@pytest.mark.parametrize("name", ["relay", "corrected", "qgm"])
def test_divergence_stops_everyone_and_names_the_site(name):
    run = Run(name, 4, quorum=2)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            for steps in range(6):
                backward(model, steps)
                if (site, steps) == (2, 1):
                    model[0].bias.grad[0] = torch.nan
                optimizer.step()

    for error in (*run.play(script), run.result):
        assert isinstance(error, DivergenceError)
        assert "site2 has" in str(error) or "site2 sent" in str(error)


@pytest.mark.parametrize("name", ["relay", "corrected"])
@pytest.mark.parametrize("quorum", [2, 3])
def test_a_site_that_finishes_early_hangs_nobody(name, quorum):
    run = Run(name, quorum=quorum, linger=0)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            for _ in range(4 if site else 2):
                run.step(peer, model, optimizer)
        return optimizer.steps

    found = run.play(script)
    if quorum == 2:
        assert found == [2, 4, 4]
    else:
        assert all("site0 is out of step: it is in close()" in str(e) for e in (*found, run.result))


def test_a_site_that_makes_another_call_than_the_rest_is_sent_away():
    run = Run(quorum=2, linger=0)

    def script(site):
        with run.join(site) as peer:
            model, _ = run.build(peer)
            return peer.gather(site) if site else peer.average(model)

    refused, *others = run.play(script)
    assert "site0 is out of step: it is in average() after 0 steps" in str(refused)
    assert others == [{"site1": 1, "site2": 2}] * 2


@pytest.mark.parametrize("last", [False, True])
def test_a_site_that_misses_an_average_is_told(last):
    run = Run(total=2 if last else 4, quorum=2)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            while optimizer.steps < run.total:
                run.step(peer, model, optimizer)
                if optimizer.steps == 2 and site == 2:
                    peer.uplink.disconnect()
                    until(lambda: 2 not in run.members)
                    try:
                        peer.average(model)
                    except RunFinished as end:
                        return end.steps
                    run.present = peer.present
                    raise Killed("lose")
                if optimizer.steps == 2:
                    peer.average(model)
                    until(lambda: last or site or hasattr(run, "present"))

    run.settings["linger"] = PATIENCE if last else 0
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = run.play(script)
    if last:
        assert found == [None, None, 2]
    else:
        assert not run.present
        assert any("site2 has missed average()" in str(each.message) for each in caught)


def test_counting_batches_is_refused_after_an_absence():
    run = Run(total=8, quorum=2, linger=0)
    absence = Absence(run, 2, 5)

    def script(site):
        absence.before_joining(site)
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            for _ in peer.batches(range(7 + site)):
                run.step(peer, model, optimizer)
                absence.after_step(peer, optimizer.steps)
        return optimizer.steps

    *others, refused = run.play(script)
    assert others == [8, 8]
    assert "batches_until" in str(refused)


def test_a_rule_that_does_not_say_how_to_go_on_refuses_by_name():
    class Mine(fastkl.QGM):
        phases = fastkl.GossipSGD.phases

    run = Run(faults=[Fault("kill", COORDINATOR, 60)], total=20)

    def script(site):
        with run.join(site) as peer:
            model = new_model()
            optimizer = Mine(model.parameters(), peer=peer)
            for _ in peer.batches_until("x", run.total):
                run.step(peer, model, optimizer)

    for error in run.play(script):
        assert isinstance(error, ValueError | PeerError)
        assert "Mine does not say how to go on" in str(error)


def test_calls_that_a_returning_site_could_not_repeat_are_refused():
    run = Run(sites=1)

    def script(site):
        with run.join(site) as peer:
            with pytest.raises(RuntimeError, match="build the optimizer before"):
                peer.gather(1)
            model, optimizer = run.build(peer)
            with pytest.raises(TypeError, match="state_dict"):
                peer.catch_up(counter=3)
            run.step(peer, model, optimizer)
            with pytest.raises(RuntimeError, match="must come before any step"):
                peer.catch_up(model=model)
            run.step(peer, *run.build(peer))

    assert "serves one optimizer for the whole run" in str(*run.play(script))


def test_large_models_travel_in_parts_and_equal_their_simulation():
    """With several chunks to a sum, which overlap sends early, and several owners of the mean."""
    first = nn.Sequential(nn.Linear(5, 1100), nn.Linear(1100, 1000), nn.BatchNorm1d(1000))
    models = [fastkl.average([first]) for _ in range(6)]

    def train(model, optimizer):
        optimizer.zero_grad()
        backward(model, 10 * optimizer.peer.rank + optimizer.steps)
        optimizer.step()

    peers = fastkl.simulate(topology.ring(3), [10, 20, 30])
    options = {"message_bits": 8, "overlap": True}
    optimizers = [
        fastkl.RelayAdam(model.parameters(), peer=peer, secure=True, **options)
        for model, peer in zip(models[3:], peers, strict=True)
    ]
    for _ in range(3):
        for pair in zip(models[3:], optimizers, strict=True):
            train(*pair)
    run = Run(faults=[Fault("cut", 1, 120)])

    def script(site):
        with run.join(site) as peer:
            optimizer = fastkl.RelayAdam(models[site].parameters(), peer=peer, **options)
            while optimizer.steps < 3:
                train(models[site], optimizer)
            return dict(peer.average(models[site]).state_dict())

    assert_identical(run.play(script), [dict(fastkl.average(models[3:]).state_dict())] * 3)
    assert run.struck


def test_a_restarted_coordinator_does_not_wait_for_a_revoked_member():
    roll = SimpleNamespace(names=("a", "b"), eligible={0}, quorum=1, named=tuple)
    membership = Membership(roll, PATIENCE, lambda *_: None, lambda _: True)
    membership.greet(0, Verdict("last", "before", 5, [0, 1]))
    membership.attend(0, Attendance("last", "step", "step()", 3))
    membership.advance(now=0)
    assert (membership.last.number, membership.last.members) == (6, [0])


def test_a_state_keeps_its_types_without_pickling():
    weight = torch.ones(2)
    state = {1: (weight, weight.detach()), "steps": Counter([3, 3]), "best": [float("inf"), None]}
    outline, tensors = through_the_wire(codec.outlined(state))
    found = codec.filled(outline, tensors)
    assert repr(found) == repr(state)
    assert len(tensors) == 1
    with pytest.raises(TypeError, match="not a builtin_function"):
        codec.outlined({"function": print})
