"""What each site really did, as noted in its own process, to hold a study's record against."""

import collections
import itertools
import json

import torch
from torch.nn.utils import parameters_to_vector

from fastkl.federated.client import Client
from fastkl.optim.engine.replica import OptimizerReplica
from fastkl.privacy import Masker
from fastkl.training.folder import RunFolder
from fastkl.training.task import Classification

_NOTES = "witness.jsonl"
_PROBE = 32
"""How many of the last weights stand for a model."""


def watch(folder, name, broken_every=None):
    """In a site's process. Its loss is NaN in every `broken_every`th round."""
    answer, mask, loss = Client.answer, Masker.mask, Classification.loss
    step, follow = OptimizerReplica.step, OptimizerReplica.follow_members
    now = {}

    def note(**facts):
        with (folder / _NOTES).open("a") as stream:
            stream.write(json.dumps({"site": name, **facts}) + "\n")

    def masking(masker, vector, keys):
        now["upload"] = vector
        return mask(masker, vector, keys)

    def answering(client, request, arguments):
        now["round"] = client._state.round
        reply = answer(client, request, arguments)
        weights = parameters_to_vector(client._state.model.parameters())
        if request == "train":
            upload = now["upload"]
            own = upload[len(weights) - _PROBE : len(weights)].tolist()
            share = float(upload[-1]) if len(upload) > len(weights) else None
            note(round=now["round"], upload=own, share=share)
        elif request in ("start", "commit"):
            note(round=client._state.round, model=weights[-_PROBE:].tolist())
        return reply

    def breaking(*arguments):
        broken = (now["round"] + 1) % broken_every == 0
        return loss(*arguments) * (torch.nan if broken else 1)

    def following(replica, *arguments):
        now["regrouped"] = True
        return follow(replica, *arguments)

    def stepping(replica):
        now["regrouped"], before = False, replica.steps
        step(replica)
        plain = replica.steps == before + 1 and not now["regrouped"]
        note(step=replica.steps, members=replica._peer.members, plain=plain)

    Client.answer, Masker.mask = answering, masking
    OptimizerReplica.step, OptimizerReplica.follow_members = stepping, following
    if broken_every:
        Classification.loss = breaking


def check_record(folder, sites):
    """Returns the record, once it agrees with the notes and with each site's own."""
    result = RunFolder(folder / "runs" / "coordinator").read("result.json")
    record, steps = result["participation"], result["step"]
    notes = list(map(json.loads, (folder / _NOTES).read_text().splitlines()))
    assert sorted(record) == sorted(sites)
    for name, own in record.items():
        assert sum(own.values()) == steps, name
    if "round" in notes[0]:
        counted, zeros = _in_the_sums(notes, sites, steps)
        for name, own in record.items():
            assert (own["counted"], own.get("not_finite", 0)) == (counted[name], zeros[name]), name
    else:
        surely, perhaps = _in_the_steps(notes, sites, steps)
        for name, own in record.items():
            assert surely[name] <= own.get("counted", 0) <= perhaps[name], (name, surely, perhaps)
    for name in sites:
        at_home = RunFolder(folder / "runs" / name).read("result.json")
        assert (at_home["participation"], at_home["step"]) == ({name: record[name]}, steps), name
    return record


def _in_the_sums(notes, sites, rounds):
    """Finds in each round the uploads that add up to the model's change, as FedAvg's do."""
    # A round that a crash undid has been run again since, so the last model holds.
    models = {note["round"]: torch.tensor(note["model"]) for note in notes if "model" in note}
    sent = collections.defaultdict(list)
    for note in notes:
        if "upload" in note:
            sent[note["round"], note["site"]].append(note)
    counted, zeros = collections.Counter(), collections.Counter()
    for round in range(rounds):
        change, fits = models[round + 1] - models[round], set()
        for choice in itertools.product(*([None, *sent[round, name]] for name in sites)):
            terms = [note for note in choice if note and any(note["upload"])]
            total = sum((torch.tensor(note["upload"]) for note in terms), 0 * change)
            if (total - change).norm() < 1e-3 * change.norm():
                shares = [note["share"] for note in terms]
                # An upload of zeros shows only in the others' shares, which then fall short of 1.
                short = None not in shares and sum(shares) < 0.999
                fits.add((frozenset(note["site"] for note in terms), short))
        assert len(fits) == 1, f"round {round + 1} is the sum of {fits}"
        ((names, short),) = fits
        counted.update(names)
        if short:
            zeros.update(n for n in sites if any(note["share"] == 0 for note in sent[round, n]))
    return counted, zeros


def _in_the_steps(notes, sites, steps):
    """Bounds, since a site may die before it notes a step, or lose its gradient in a regrouping."""
    by_step = collections.defaultdict(list)
    for note in notes:
        by_step[note["step"]].append(note)
    surely, perhaps = collections.Counter(), collections.Counter()
    for step in range(1, steps + 1):
        members = by_step[step][-1]["members"] if by_step[step] else sites
        last = {note["site"]: note for note in by_step[step] if note["members"] == members}
        surely.update(name for name, note in last.items() if note["plain"])
        perhaps.update(members)
    return surely, perhaps
