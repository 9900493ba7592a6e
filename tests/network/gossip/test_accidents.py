"""What one site does by accident neither stops a run nor spoils it, and the record is true."""

import contextlib
import threading

import pytest
import torch

import fastkl
from fastkl import _C, PeerError, topology
from fastkl.network.gossip import meeting_peer, parts
from fastkl.network.gossip.membership import Formation
from fastkl.network.messages import Outgoing
from fastkl.ops.step.cpu import CpuStep
from fastkl.optim.engine import relay
from tests.helpers import assert_identical, backward, flat
from tests.network.gossip import wires
from tests.network.gossip.test_members import Absence, scheduled
from tests.network.gossip.wires import Killed, Run, new_model, simulation
from tests.network.support import PATIENCE, until

pytestmark = pytest.mark.filterwarnings("ignore:site.* has (missed|left)")


def train(run, peer, model, optimizer, after_step=lambda steps: None):
    while optimizer.steps < run.total:
        run.step(peer, model, optimizer)
        after_step(optimizer.steps)


# The record.


@pytest.mark.parametrize("name", ["relay", "corrected", "qgm"])
def test_the_record_has_an_absence_and_the_coordinator_warns_of_it(name, caplog):
    run = Run(name, total=9, quorum=2)
    run.play(scheduled(run, Absence(run, 2, 6)))
    first, _, away = run.result.participation.values()
    taken = sum(2 in sites for sites in run.history.values())
    # It may die before it has said that it took its second step of gossip.
    assert away["counted"] in ((taken,) if name == "relay" else (taken, taken - 1))
    assert away["absent"] >= 2
    assert sum(away.values()) == sum(first.values()) == 9
    assert first.keys() <= {"counted", "discarded"}
    assert f"site2 counted in {away['counted']} of 9 steps (" in caplog.text


def test_a_gradient_for_old_weights_is_late():
    run = Run(total=9, quorum=2)
    run.play(scheduled(run, Absence(run, 2, 6, "cut")))
    away = run.result.participation["site2"]
    assert away["counted"] == sum(2 in sites for sites in run.gradients.values())
    assert away["late"] >= 1


@pytest.mark.parametrize("name", ["relay", "corrected"])
@pytest.mark.parametrize("every", [1, 2])
def test_the_record_goes_back_with_the_weights_when_everyone_has_died(name, every, tmp_path):
    def script(run, overflows):
        def site_script(site):
            with run.join(site) as peer:
                model, optimizer = run.build(peer)
                checkpoints = fastkl.Checkpoints(tmp_path, model, optimizer)
                for step in range(checkpoints.resume(), run.total):
                    optimizer.found_inf = torch.tensor(float((site, step) in overflows))
                    run.step(peer, model, optimizer)
                    if step == 2:
                        checkpoints.save()
                peer.gather(None)
                return peer.participation

        return site_script

    first, second = Run(name, 2, 6, gossip_every=every), Run(name, 2, 6, gossip_every=every)
    first.play(script(first, {(0, 2), (0, 4), (1, 3)}))
    assert first.result.participation["site0"] == {"counted": 4, "not_finite": 2}
    expected = {"site0": {"counted": 5, "not_finite": 1}, "site1": {"counted": 6}}
    assert second.play(script(second, ())) == [expected] * 2
    assert second.result.participation == expected


def test_steps_that_no_checkpoint_has_recorded_are_not_made_up():
    run, saved = Run(sites=2, total=2), {}

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            if site in saved:
                optimizer.load_state_dict(saved[site])
            train(run, peer, model, optimizer)
            saved[site] = optimizer.state_dict()

    run.play(script)
    run = Run(sites=2, total=4)
    assert run.play(script) == [None] * 2
    assert list(run.result.participation.values()) == [{"counted": 2, "unrecorded": 2}] * 2


def test_a_run_that_trained_nothing_fails():
    run = Run(sites=2, total=3, gossip_every=4)
    for error in (*run.play(), run.result):
        assert isinstance(error, PeerError)
        assert "trained nothing: site0 counted in 0 of 3 steps (3 discarded)" in str(error)


# Other processors.


@pytest.mark.parametrize("name", ["relay", "corrected"])
@pytest.mark.parametrize("error", [2e-7, 1e-3])
def test_initial_weights_may_differ_by_rounding_alone(name, error):
    run = Run(name)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            model[0].weight.data[0, 0] += error * site
            train(run, peer, model, optimizer)
        return flat(model)

    found = run.play(script)
    if error < 1e-4:
        for site, expected in enumerate(simulation(name, topology.ring(3)).run(4).weights()):
            # Each first gradient is for the site's own weights.
            torch.testing.assert_close(found[site], expected)
        assert name != "relay" or torch.equal(found[0], found[2])
    else:
        assert all("start from different weights" in str(e) for e in (*found, run.result))


@pytest.mark.parametrize("way", ["catching up", "the first comparison"])
def test_no_site_takes_another_ones_starting_weights(way, monkeypatch):
    run, models = Run(sites=2), {}
    if way == "catching up":  # The coordinator says that site1 is behind.
        packed = Formation.packed
        monkeypatch.setattr(Formation, "packed", lambda own: packed(own) | {"copiers": [1]})
    else:  # site0 passes the check of the weights, and brings others to the comparison.
        monkeypatch.setattr(meeting_peer.MeetingPeer, "_take_initial_weights", lambda *_: None)

    def script(site):
        with run.join(site) as peer:
            models[site], optimizer = run.build(peer)
            models[site][0].bias.data += site == 0
            train(run, peer, models[site], optimizer)

    victim = wires.in_thread(script, 1)
    wires.in_thread(run._coordinate), wires.in_thread(script, 0)
    try:
        assert "weights" in str(victim.exception(PATIENCE))
    finally:
        run.over = True
        run.hub.close()
    assert_identical(flat(models[1]), flat(new_model()))


@pytest.mark.parametrize("bits", [8, 32])
def test_sites_with_other_instructions_stay_together(bits, monkeypatch):
    """Each of this processor's instruction sets, and plain torch as on a device without kernels."""
    sets, own, lock = _C.instruction_sets(), threading.local(), threading.RLock()

    def with_own_instructions(method):
        def call(*arguments):
            with lock:
                _C.use_instruction_set(own.instructions)
                return method(*arguments)

        return call

    for method in ("run", "add_up", "check_sum"):
        monkeypatch.setattr(CpuStep, method, with_own_instructions(getattr(CpuStep, method)))
    monkeypatch.setattr(relay, "COMPARISON_ROUNDS", 20)
    run = Run(sites=len(sets) + 1, total=25)

    def script(site):
        own.instructions, backend = (sets[site], "cpu") if site < len(sets) else (None, "reference")
        with run.join(site) as peer:
            model, options = new_model(), {"message_bits": bits, "max_grad_norm": 1.0}
            optimizer = fastkl.RelayAdam(model.parameters(), peer=peer, backend=backend, **options)
            train(run, peer, model, optimizer)
            return flat(peer.average(model))

    try:
        found = run.play(script)
    finally:
        _C.use_instruction_set(sets[-1])
    assert_identical(found, [found[0]] * run.size)
    for sites in run.history.values():
        for weights, _ in sites.values():
            torch.testing.assert_close(weights, sites[0][0], rtol=0, atol=1e-6)


# Sites that are out of line.


def test_a_site_that_catches_up_inside_its_step_gets_that_steps_learning_rate(tmp_path):
    """It was cut off, and the others have since died and come back from their checkpoints."""
    run, died = Run(total=8, quorum=2), set()

    def script(site):
        if site in died:
            until(lambda: len(died) == 2 and 2 in run.coordinator._membership._with("regroup"))
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            checkpoints = fastkl.Checkpoints(tmp_path, model, optimizer)
            checkpoints.resume()
            while optimizer.steps < run.total:
                optimizer.param_groups[0]["lr"] = 0.02 / (1 + optimizer.steps)
                run.step(peer, model, optimizer)
                if (site, optimizer.steps) == (2, 2):
                    peer.uplink.disconnect()
                    until(lambda: len(died) == 2)
                if site < 2 and optimizer.steps == 5 and site not in died:
                    checkpoints.save()
                    peer.uplink.disconnect()
                    died.add(site)
                    raise Killed("kill")
        return flat(model)

    found = run.play(script)
    assert_identical(found, [run.history[8][0][0]] * 3)
    assert 2 in run.history[6]


@pytest.mark.parametrize("name", ["relay", "corrected", "qgm", "tracking"])
@pytest.mark.parametrize(("steps", "call"), [(3, "average"), (5, "average"), (5, "close")])
def test_a_site_one_step_out_of_line_is_told_at_once_and_the_others_finish(name, steps, call):
    """No timeout can end within this test."""
    run = Run(name, 4, quorum=3 if steps == 3 else 4, timeout=1e6, linger=0)

    def script(site):
        with run.join(site) as peer:
            model, optimizer = run.build(peer)
            for step in range(steps if site == 3 else 4):
                backward(model, step)
                optimizer.step()
            if call == "average" and (site == 3 or steps == 5):
                peer.average(model)
        return optimizer.steps

    *others, odd = run.play(script)
    assert "site3 is out of step" in str(odd)
    assert (others, run.result.steps) == ([4] * 3, 4)


# Large models.


@pytest.mark.parametrize("name", ["relay", "corrected"])
def test_a_model_over_the_message_limit_trains_catches_up_and_is_handed_over(name, monkeypatch):
    monkeypatch.setattr(wires, "LARGEST", 1 << 14)
    monkeypatch.setattr(
        wires, "small_model", lambda: torch.manual_seed(0) and torch.nn.Linear(5, 999)
    )
    run = Run(name, 4, faults=[wires.Fault("kill", 1, 60)], quorum=3)

    def script(site):
        if site == 3:  # It misses the end.
            with contextlib.suppress(Killed), run.join(site) as peer:
                peer.catch_up(model=run.build(peer)[0])
                raise Killed
            until(lambda: run.coordinator._finished)
        return run.script(site)

    found = run.play(script)
    assert run.struck
    assert_identical(found, [torch.cat([t.flatten() for t in run.result.model.values()])] * 4)


def test_parts_give_their_message_or_nothing():
    value = {"flags": torch.rand(999) > 0.5, "weights": [torch.rand(30, 20).T, torch.ones(0)]}
    first, second = (list(parts.cut(value, 1024)) for _ in range(2))
    assert all(Outgoing(part, 1024) for part in first)
    joiner = parts.Joiner()
    assert not any(joiner.whole(0, part) for part in (*first[:3], *second[3:], *second[:-1]))
    assert_identical(joiner.whole(0, second[-1]), value)
    with pytest.raises(ValueError, match="do not hold their tensors"):
        [joiner.whole(0, part | {"count": 2}) for part in first[:2]]


def test_parts_that_would_pass_their_limit_are_refused_at_the_first():
    piece = torch.zeros(1024, dtype=torch.uint8)
    with pytest.raises(ValueError, match="may have 16 GiB"):
        parts.Joiner().whole(0, {"kind": "part", "of": "a", "count": 2**25, "piece": piece})
