"""What a coordinator can learn from all that it receives, and what it can't get away with."""

import collections
import copy
import random

import networkx
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_digits
from torch import nn

import fastkl
from fastkl import PeerError, topology
from fastkl.network import coordinate
from fastkl.network.frames import FrameKind
from fastkl.network.gossip import membership
from fastkl.network.gossip.seals import Seals
from fastkl.network.gossip.sums import Upload
from fastkl.network.hub import Hub
from fastkl.ops.masks import add_streams
from fastkl.ops.step.reference_summable import Blocks
from fastkl.optim.engine.summable_round import SummableRound
from fastkl.privacy import masks
from fastkl.privacy.keys import KeyPair
from tests.helpers import OPTIMIZERS, assert_identical, flat
from tests.network.gossip.test_faults import (
    assert_all_have,
    assert_steps_are_pooled_adamw,
    faults,
    final_of,
)
from tests.network.gossip.wires import COORDINATOR, Fault, Run, simulation
from tests.network.support import PATIENCE, in_thread, make_network

pytestmark = pytest.mark.filterwarnings("ignore:site.* has (missed|left)")

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)


def passes_for_uniform(data):
    counts = np.bincount(np.frombuffer(data, np.uint8), minlength=256)
    return len(data) > 10_000 and stats.chisquare(counts).pvalue > 1e-7


def train(peer, start, name="relay", steps=4, **options):
    model = copy.deepcopy(start)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01, peer=peer, **options)
    for _ in peer.batches_until("x", steps):
        batch = slice(first := 400 * peer.site + 8 * optimizer.steps, first + 8)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(IMAGES[batch] - 0.5), LABELS[batch]).backward()
        optimizer.step()
    return flat(peer.average(model))


@pytest.fixture
def start():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


@pytest.mark.parametrize(
    ("name", "options"), [("relay", {"message_bits": 8}), ("relay", {}), ("expectation", {})]
)
def test_every_tensor_that_the_coordinator_receives_passes_for_uniform(
    name, options, start, tmp_path, monkeypatch
):
    kept, take = collections.defaultdict(bytearray), Hub._take

    def keep(hub, session, frame):
        kept[frame.kind, session.site] += frame.body
        take(hub, session, frame)

    def site(number):
        own = copy.deepcopy(start)
        own[0].bias.data += number  # So that the sites have to catch up.
        with fastkl.join(net / f"site{number}", 10, initial_weights="rank0") as peer:
            return train(peer, own, name, **options)

    monkeypatch.setattr(Hub, "_take", keep)
    net = make_network(tmp_path)
    sites = [in_thread(site, number) for number in range(3)]
    coordinate(net / "coordinator")
    assert_identical([each.result(PATIENCE) for each in sites[1:]], [sites[0].result()] * 2)
    for (kind, _), data in kept.items():
        if kind in (FrameKind.CHUNK, FrameKind.RELAYED_CHUNK):
            assert passes_for_uniform(data)
        else:
            assert len(data) < 10_000  # Names, shapes and keys, with no room for a vector.
    if name == "relay":
        uploads = [np.frombuffer(kept[FrameKind.CHUNK, number], np.int32) for number in range(3)]
        assert passes_for_uniform(sum(uploads).tobytes())
        assert passes_for_uniform((uploads[0] - uploads[1]).tobytes())


def images_in(words, sums, state, reach):
    """A first layer's row over its bias is an image, if only that image has switched it on."""
    message = sums.read(words.view(torch.uint8))
    weight, bias = (
        (blocks._read(message)[2] * blocks._step).flatten()
        for blocks in (Blocks(sums, state, reach, index) for index in (0, 1))
    )
    guesses = (weight.view(128, 64) / bias[:128, None]).nan_to_num(9, 9, 9) + 0.5
    return set((torch.cdist(guesses, IMAGES, p=torch.inf) < 0.5 / 255).nonzero()[:, 1].tolist())


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("attacker", ["without masks", "coordinator", "with a site's keys"])
def test_no_image_is_recovered_from_an_upload(attacker, bits, start, monkeypatch):
    """It is even given the scale, which only a site knows."""
    scales, held, settles = [], [], SummableRound.settles

    def note_scale(round, total):
        if round._relay.peer.site == 0:
            state, reach = copy.deepcopy((round._prepared.state, round._buffers.fit.reach))
            scales.append((round.format, state, reach))
        return settles(round, total)

    def script(site):
        with run.join(site) as peer:
            train(peer, start, message_bits=bits)
            held.extend([peer._masks] * (site == 0))

    monkeypatch.setattr(SummableRound, "settles", note_scale)
    if attacker == "without masks":
        monkeypatch.setattr(masks, "add_streams", lambda *_: None)
    run = Run()
    assert run.play(script) == [None] * 3
    found = set()
    for site in (1, 2):
        chunks = [value for *source, value in run.heard if source == [site, "masked sum"]]
        for chunk, scale in zip(chunks, scales, strict=True):
            if attacker == "with a site's keys":
                add_streams(chunk["words"], [held[0]._added[site - 1]], [], chunk["stream"])
            found |= images_in(chunk["words"], *scale)
    assert len(found) > 10 if attacker == "without masks" else not found


def test_a_sites_keys_do_take_off_its_own_masks_so_two_sites_hide_nothing_from_each_other():
    pairs = KeyPair(), KeyPair()
    first, second = (masks.Masks(own, [p.public for p in pairs], bytes(32)) for own in pairs)
    stream = second.hide(words := torch.arange(100, dtype=torch.int32))
    add_streams(words, [first._added[0]], [], stream)
    assert words.tolist() == list(range(100))


@pytest.mark.parametrize("size", [2, 9, 10, 40])
def test_the_masks_cancel_and_it_takes_eight_sites_to_cut_the_others_apart(size):
    pairs, total = [KeyPair() for _ in range(size)], torch.zeros(3000, dtype=torch.int32)
    holders = collections.defaultdict(list)
    for rank, own in enumerate(pairs):
        mine = masks.Masks(own, [pair.public for pair in pairs], b"g" * 32)
        for key in mine._added + mine._subtracted:
            holders[key].append(rank)
        stream = mine.hide(words := torch.ones_like(total))
        total += words
    assert passes_for_uniform(total.numpy().tobytes())
    mine.reveal(total, stream)
    assert (total == size).all()
    assert holders.pop(b"g" * 32) == [0]
    assert networkx.node_connectivity(networkx.Graph(list(holders.values()))) == min(size - 1, 8)


def test_over_50_faults_no_mask_is_used_twice_and_no_gradient_goes_to_two_sets(
    tmp_path, monkeypatch
):
    used, given, hide, advance = [], collections.defaultdict(set), masks.Masks.hide, Upload.advance

    def note_masks(own, words):
        stream = hide(own, words)
        used.extend((key, stream, "added") for key in own._added)
        used.extend((key, stream, "subtracted") for key in own._subtracted)
        return stream

    def note_gradient(upload, *arguments):
        advance(upload, *arguments)
        round, peer = upload.reduction, upload.reduction._relay.peer
        if round._prepared.state.vectors["unsent"].any():
            given[seed, peer.site, round.round].add(peer.members)

    monkeypatch.setattr(masks.Masks, "hide", note_masks)
    monkeypatch.setattr(Upload, "advance", note_gradient)
    struck = seed = 0
    while struck < 50:
        draw = random.Random(seed := seed + 1)
        plan = [Fault(draw.choice(["kill", "cut"]), k, draw.randint(8, 50)) for k in range(3)]
        plan.append(Fault("kill", COORDINATOR, draw.randint(20, 150)))
        options = {"quorum": 3 + seed % 2, "message_bits": 8, "out": tmp_path / str(seed)}
        run = Run("relay", 4, 6, plan, **options)
        assert_all_have(run, run.play(), final_of(run))
        struck += len(run.struck)
    assert len(set(used)) == len(used) > 1000
    assert {len(sets) for sets in given.values()} == {1}


@pytest.mark.parametrize("forgery", ["its own key", "one site twice", "an old key"])
def test_a_coordinator_that_hands_out_a_false_key_gets_no_upload(forgery, monkeypatch):
    honest, seen = membership.Formation, []

    def forged(names, counts, steps, donor, copiers, in_step, keys, *rest):
        if forgery == "its own key":
            keys = [{**key, "key": KeyPair().public.hex()} for key in keys]
        elif forgery == "one site twice":
            names, keys = [*names[:2], names[0]], [*keys[:2], keys[0]]
        else:
            keys = seen[0]
        return honest(names, counts, steps, donor, copiers, in_step, keys, *rest)

    monkeypatch.setattr(membership, "Formation", lambda *a: seen.append(a[6]) or honest(*a))
    Run(total=1).play()
    monkeypatch.setattr(membership, "Formation", forged)
    run = Run()

    def script(site):
        with pytest.raises(PeerError, match="has passed on false keys"):
            run.script(site)

    sites = [in_thread(script, site) for site in range(3)]
    in_thread(run._coordinate)
    assert [site.result(PATIENCE) for site in sites] == [None] * 3
    run.over = True
    assert "masked sum" not in {what for _, what, _ in run.heard}


def test_a_seal_opens_only_for_its_receiver_and_only_unchanged():
    pairs = [KeyPair() for _ in range(3)]
    publics = {site: pair.public for site, pair in enumerate(pairs)}
    sender, receiver, other = (Seals(pair, site, publics) for site, pair in enumerate(pairs))
    tensors = [torch.randn(3, 2).T, torch.ones(()).bfloat16(), torch.zeros(0, 2), torch.eye(2) > 0]
    letters, parts = sealed = sender.sealed([1], "a", value := {"x": tensors, "n": 1})
    assert_identical(receiver.opened(0, "a", sealed), value)
    for seals, *attempt in [
        (other, 0, "a", [{"2": letters["1"]}, parts]),
        (receiver, 2, "a", sealed),
        (receiver, 0, "b", sealed),
        (receiver, 0, "a", [letters, [parts[0] + 1, *parts[1:]]]),
        (receiver, 0, "a", [letters, parts[:2]]),
        (receiver, 0, "a", [letters, "text"]),
    ]:
        with pytest.raises(ValueError, match="its seal is broken"):
            seals.opened(*attempt)


@pytest.mark.parametrize("largest", [2**30, 1024])
def test_a_site_that_misses_a_total_is_sent_it_again_or_else_catches_up(largest):
    expected = flat(fastkl.average(simulation("relay", topology.ring(3)).run(4).models))
    for fault in [each for each in faults(["cut"], None) if each.party == 1][14:22]:
        run = Run(faults=[fault])
        run.largest_message = largest
        found = run.play()
        assert_all_have(run, found, expected if largest > 1024 else final_of(run))
        assert_steps_are_pooled_adamw(run)


def test_sums_in_the_clear_are_refused():
    def script(site):
        with run.join(site) as peer:
            fastkl.RelayAdam([torch.zeros(1, requires_grad=True)], peer=peer, secure=False)

    run = Run(sites=1)
    in_thread(run._coordinate)
    with pytest.raises(ValueError, match="always secure"):
        script(0)
    run.over = True
