"""The format of an optimizer's state_dict. docs/checkpoints.md describes it."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl.ops import ParamSet
from fastkl.ops.messages import MessageFormat
from fastkl.ops.summable import RANGES
from fastkl.optim.engine import torch_flags
from fastkl.optim.engine.flat_state import SENT, FlatState
from fastkl.optim.engine.gossip import Gossip
from fastkl.optim.engine.outbox import Outbox
from fastkl.optim.engine.relay import Relay
from fastkl.optim.engine.rounds import Progress, ResumeState, Rounds

FORMAT_VERSION = 2

# torch.distributed.checkpoint keeps only "state" and "param_groups", so the facts about the run
# travel in the groups, as one string. Its flattened form keeps only the keys that the optimizer's
# own groups have, so there this one holds None.
FACTS = "fastkl"


class Owner(NamedTuple):
    """What saving and loading need to know of an optimizer."""

    algorithm: str
    run_config: Mapping[str, Any]
    defaults: Mapping[str, Any]
    check_group: Callable[[Mapping[str, Any]], None]
    groups: Sequence[Mapping[str, Any]]
    params: ParamSet
    state_names: Sequence[str]
    rounds: Rounds | None
    message_dtype: torch.dtype
    sent_names: Sequence[str]
    open_options: Mapping[str, float]
    """Those in `run_config` that take the checkpoint's value, or this one if it has none."""

    def outbox_for(self, members: frozenset[int]) -> Outbox:
        layout = self.params.layout.only(members)
        message_format = MessageFormat(layout, self.message_dtype, self.params.device)
        return Outbox(message_format, isinstance(self.rounds, Gossip) and self.rounds.sends_moment)


class Unpacked(NamedTuple):
    """A checkpoint that has been checked, in new buffers."""

    groups: list[dict[str, Any]]
    state: FlatState
    resume: ResumeState
    options: dict[str, float]
    foreign: dict[Any, Any]
    """What wrappers and tools had added to `optimizer.state`."""


def copied(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _copy(value) for name, value in entries.items()}


def _copy(value: Any) -> Any:
    """A NumPy number, as a hand-written schedule makes, would not load with weights_only."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return copied(value)
    if isinstance(value, np.generic):
        return value.item()
    return _row_major_copy(value) if isinstance(value, Tensor) else value


def _row_major_copy(tensor: Tensor) -> Tensor:
    """So that a checkpoint does not depend on the model's memory format."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def pack(packed: dict[str, Any], owner: Owner, members: frozenset[int]) -> dict[str, Any]:
    """Completes what torch has packed. `members` are the parameters that have state."""
    gossip, params = owner.rounds, owner.params
    everything = frozenset(range(len(params.params)))
    facts: dict[str, Any] = {"format": FORMAT_VERSION, "algorithm": owner.algorithm}
    state, keys = copied(packed["state"]), _keys(packed["param_groups"], owner)
    for key, name in itertools.product(state.keys() & keys, SENT):
        state[key].pop(name, None)
    if "shard" in owner.run_config:
        facts["shard"] = owner.run_config["shard"]
    if isinstance(relay := owner.rounds, Relay):
        facts |= {"network": _network_facts(owner, relay), "progress": asdict(relay.progress)}
        facts["with gradient"] = sorted(relay.with_gradient)
        if relay.last_norm is not None:
            facts["last norm"] = float(relay.last_norm)
    if isinstance(gossip, Gossip):
        progress, outbox = asdict(gossip.progress), gossip.outbox
        wanted = params.layout.shapes, owner.message_dtype
        if outbox is None or (outbox.format.layout.shapes, outbox.format.dtype) != wanted:
            outbox = owner.outbox_for(members)
            progress |= {"unread": False, "moment_round": None}
        elif gossip.requests is not None:
            trained = {gossip.peer.rank: gossip.trainable, **gossip.requests.by_neighbour}
            facts["frozen at"] = {j: sorted(everything - trained[j]) for j in sorted(trained)}
        facts |= {"network": _network_facts(owner, gossip), "progress": progress}
        for name, vector in _kept_vectors(owner, outbox).items():
            members &= outbox.sent
            for index in members:
                state[keys[index]][name] = _row_major_copy(outbox.format.layout.view(vector, index))
    if members != everything:
        facts["left out"] = sorted(everything - members)
    groups = [{**copied(group), FACTS: json.dumps(facts)} for group in packed["param_groups"]]
    return {"state": state, "param_groups": groups}


def unpack(packed: Any, owner: Owner) -> Unpacked:
    """Checks a checkpoint and copies it into new buffers. The optimizer is left as it is."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= set(packed):
        raise ValueError("this is not an optimizer's state_dict: it lacks state or param_groups")
    saved_groups, params = packed["param_groups"], owner.params
    sizes = [[len(g["params"]) for g in side] for side in (saved_groups, owner.groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the checkpoint is for another model: its parameter groups hold {sizes[0]} "
            f"parameters, and this optimizer's hold {sizes[1]}"
        )
    facts = _checked_facts(saved_groups, owner)
    groups = [_checked_group(group, owner, bool(facts)) for group in saved_groups]
    entries, foreign = _split_state(packed["state"], _keys(saved_groups, owner), owner)
    # torch keeps no state for a parameter that never had a gradient.
    required = params.trainable - set(facts.get("left out", ())) if facts else frozenset[int]()
    _check_entries(entries, owner, required, "network" in facts)
    if "network" in facts and not _is_own(facts, owner):
        for entry in entries:
            entry.pop("unsent", None)  # The other client's rounding error would count twice.
    by_param = dict(zip(params.params, entries, strict=True))
    state = FlatState(owner.state_names, params, params.trainable, by_param)
    if "network" not in facts:
        return Unpacked(groups, state, ResumeState(), {}, foreign)
    options = {key: type(v)(facts["network"].get(key, v)) for key, v in owner.open_options.items()}
    return Unpacked(groups, state, _resume_state(facts, entries, owner, required), options, foreign)


def _split_state(
    state: Mapping[Any, Any], keys: Sequence[Any], owner: Owner
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """This optimizer's entries for each parameter, and a copy of everything else."""
    own = {"step", "residual", RANGES, *SENT, *owner.state_names}
    entries, foreign = [], dict(state)
    for key in keys:
        # torch.distributed.checkpoint puts an empty dict where a flattened checkpoint has nothing.
        found = {n: v for n, v in foreign.pop(key, {}).items() if not isinstance(v, dict) or v}
        entries.append({name: found.pop(name) for name in own & found.keys()})
        if found:
            foreign[key] = found
    return entries, copied(foreign)


def _resume_state(
    facts: Mapping[str, Any], entries: list[Any], owner: Owner, required: frozenset[int]
) -> ResumeState:
    assert owner.rounds is not None
    progress = Progress(**facts["progress"])
    if isinstance(owner.rounds, Relay):
        gathered = frozenset(facts["with gradient"])
        return ResumeState(progress, with_gradient=gathered, last_norm=facts.get("last norm"))
    if facts["format"] == 1:
        entries = _from_format_1(entries, owner)
    everything = frozenset(range(len(entries)))
    trained = {int(j): everything - set(frozen) for j, frozen in facts.get("frozen at", {}).items()}
    outbox = _unpack_outbox(entries, owner, required, set(facts.get("left out", ())))
    trainable = trained.pop(owner.rounds.peer.rank, owner.params.trainable)
    requests = trained if "frozen at" in facts else None
    return ResumeState(progress, outbox, trainable, requests)


def _from_format_1(entries: list[Any], owner: Owner) -> list[Any]:
    """CorrectedAdam mixed within its step, so it saved no message, and has none left to mix."""
    if "sent" not in owner.sent_names:
        return entries
    return [
        {"sent": torch.zeros_like(entry["sent_moment"]), **entry} if "movement" in entry else entry
        for entry in entries
    ]


def _unpack_outbox(
    entries: Sequence[Mapping[str, Any]], owner: Owner, required: frozenset[int], left_out: set[int]
) -> Outbox:
    saved = {i for i, entry in enumerate(entries) if entry.keys() & SENT} - left_out
    outbox = owner.outbox_for(required | saved)
    for name, vector in _kept_vectors(owner, outbox).items():
        for index in outbox.sent:
            view, entry = outbox.format.layout.view(vector, index), entries[index]
            if name not in entry or entry[name].shape != view.shape:
                raise ValueError(f"the checkpoint lacks {name} for parameter {index}")
            view.copy_(entry[name])
        if not vector.isfinite().all():
            outbox.last.not_finite.fill_(1)
            outbox.alarm.set(1)
    return outbox


def _kept_vectors(owner: Owner, outbox: Outbox) -> dict[str, Tensor]:
    vectors = zip(SENT, (outbox.last.vector, outbox.last.moment), strict=True)
    return {name: v for name, v in vectors if v is not None and name in owner.sent_names}


def _keys(saved: Sequence[Any], owner: Owner) -> list[Any]:
    """The key in the checkpoint's state of each of the optimizer's parameters."""
    key_by_id = {
        id(param): key
        for saved_group, group in zip(saved, owner.groups, strict=True)
        for key, param in zip(saved_group["params"], group["params"], strict=True)
    }
    return [key_by_id[id(param)] for param in owner.params.params]


def _network_facts(owner: Owner, rounds: Rounds) -> dict[str, Any]:
    graph = rounds.peer.graph
    return {
        "graph": graph.digest,
        "graph name": graph.name,
        "client": rounds.peer.rank,
        **owner.run_config,
    }


def _checked_facts(groups: Sequence[Any], owner: Owner) -> dict[str, Any]:
    """The facts that fastkl saved. A checkpoint of torch's own has none."""
    if groups[0].get(FACTS) is None:
        return {}
    try:
        facts: dict[str, Any] = json.loads(groups[0][FACTS])
        version, algorithm = facts["format"], facts["algorithm"]
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(f"the checkpoint's {FACTS!r} entry is damaged: {error}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format version {version}, and this fastkl reads "
            f"up to {FORMAT_VERSION}: upgrade fastkl"
        )
    if algorithm != owner.algorithm:
        raise ValueError(f"the checkpoint is for {algorithm}, not {owner.algorithm}")
    if facts.get("shard") != (shard := owner.run_config.get("shard")):
        raise ValueError(
            f"the checkpoint is for shard {facts.get('shard')}, not {shard}: each shard's process "
            "must save its own state_dict()"
        )
    if "network" not in facts:
        return facts
    saved = facts["network"]
    if owner.rounds is None:
        raise ValueError(
            f"the checkpoint is client {saved['client']}'s on the graph {saved['graph name']}, "
            "but this optimizer has no peer"
        )
    own = _network_facts(owner, owner.rounds)
    if owner.rounds.elastic:
        # Both change with the members, and what depends on them is reset before the next step.
        saved = {**saved, "graph": own["graph"], "client": own["client"]}
    elif isinstance(owner.rounds, Relay) and not facts["progress"]["steps"] % owner.rounds.every:
        # Between rounds, all clients hold the same but for their rounding errors.
        saved = {**saved, "client": own["client"]}
    if saved["graph"] != own["graph"]:
        raise ValueError(
            f"the checkpoint is for another graph: {saved['graph name']}, not {own['graph name']}"
        )
    for name, value in own.items():
        if name not in ("graph name", *owner.open_options) and saved.get(name) != value:
            raise ValueError(f"the checkpoint is for {name} {saved.get(name)!r}, not {value!r}")
    return facts


def _is_own(facts: Mapping[str, Any], owner: Owner) -> bool:
    assert owner.rounds is not None
    return owner.rounds.elastic or facts["network"]["client"] == owner.rounds.peer.rank


def _checked_group(saved: Mapping[str, Any], owner: Owner, own: bool) -> Any:
    flags = torch_flags.unimplemented(owner.defaults)
    group = {key: value for key, value in saved.items() if key not in flags} | {FACTS: None}
    if not own:
        if "exp_avg" not in owner.state_names or "betas" not in group:
            raise ValueError(
                f"the checkpoint is for another algorithm than {owner.algorithm}. Of "
                "torch's own, only AdamW's loads, into RelayAdam, KLAdam or EuclideanAdam"
            )
        if saved.get("amsgrad"):
            raise ValueError("the checkpoint uses amsgrad, which fastkl does not implement")
        if not saved.get("decoupled_weight_decay", True) and group["weight_decay"]:
            raise ValueError("the checkpoint uses Adam's coupled weight decay, not AdamW's")
        if "amsgrad" not in saved:
            raise ValueError(f"the checkpoint is not AdamW's: its group has {sorted(saved)}")
    if missing := [k for k in owner.defaults if k not in group and k not in flags]:
        raise ValueError(f"a parameter group in the checkpoint lacks {missing}")
    owner.check_group(group)
    return group


def _check_entries(
    entries: Sequence[Mapping[str, Any]], owner: Owner, required: frozenset[int], in_network: bool
) -> None:
    optional = {RANGES} if in_network else {RANGES, "unsent"}
    names = {"step", *owner.state_names}
    for index, entry in enumerate(entries):
        if not entry and index not in required:
            continue
        if missing := names - optional - set(entry):
            raise ValueError(f"the checkpoint lacks {sorted(missing)} for parameter {index}")
        for name, value in entry.items():
            if name != "step" and not (isinstance(value, Tensor) and value.is_floating_point()):
                raise ValueError(f"the checkpoint's {name} for parameter {index} is not a tensor")
        if not float(entry["step"]) >= 0:
            raise ValueError(f"the checkpoint's step for parameter {index} is {entry['step']}")
