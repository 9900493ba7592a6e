"""The format of an optimizer's state_dict. docs/checkpoints.md describes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl.ops import Tensors
from fastkl.optim.gossip import Gossip, Progress
from fastkl.optim.outbox import Outbox
from fastkl.optim.store import Store

if TYPE_CHECKING:
    from fastkl.optim.base import GossipOptimizer

FORMAT_VERSION = 1

# torch.distributed.checkpoint keeps only "state" and "param_groups", so the facts about the run
# travel in the groups, as one string.
_FACTS = "fastkl"
_SENT = "sent", "sent_moment"
_TORCH_ONLY = "amsgrad", "foreach", "capturable", "differentiable", "fused"


class Unpacked(NamedTuple):
    groups: list[dict[str, Any]]
    store: Store
    progress: Progress
    outbox: Outbox | None


def copied(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copy(value) for name, value in entries.items()}


def _copy(value: Any) -> Any:
    """A NumPy number, as a hand-written schedule makes, would not load with weights_only."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.detach().clone() if isinstance(value, Tensor) else value


def pack(
    packed: dict[str, Any], optimizer: "GossipOptimizer", tensors: Tensors, wire: torch.dtype
) -> dict[str, Any]:
    """Completes what torch has packed."""
    gossip = optimizer._gossip
    facts: dict[str, Any] = {"format": FORMAT_VERSION, "algorithm": type(optimizer).__name__}
    state = {key: copied(entries) for key, entries in packed["state"].items()}
    if gossip is not None:
        progress, outbox = asdict(gossip.progress), gossip.outbox
        if outbox is None or (outbox.layout.shapes, outbox.dtype) != (tensors.layout.shapes, wire):
            outbox = Outbox(tensors.layout, wire, optimizer._store.device, gossip.sends_moment)
            progress |= {"unread": False, "moment_round": None}
        facts |= {"network": _network_facts(optimizer, gossip), "progress": progress}
        keys = _keys(packed["param_groups"], optimizer.param_groups, tensors)
        for name, vector in _kept_vectors(optimizer, outbox).items():
            for index, key in enumerate(keys):
                state[key][name] = tensors.layout.view(vector, index).clone()
    groups = [{**copied(group), _FACTS: json.dumps(facts)} for group in packed["param_groups"]]
    return {"state": state, "param_groups": groups}


def unpack(packed: Any, optimizer: "GossipOptimizer", tensors: Tensors) -> Unpacked:
    """Checks a checkpoint and copies it into new buffers. The optimizer is left as it is."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= set(packed):
        raise ValueError("this is not an optimizer's state_dict: it lacks state or param_groups")
    saved_groups = packed["param_groups"]
    sizes = [[len(g["params"]) for g in side] for side in (saved_groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the checkpoint is for another model: its parameter groups hold {sizes[0]} "
            f"parameters, and this optimizer's hold {sizes[1]}"
        )
    facts = _checked_facts(saved_groups, optimizer)
    groups = [_checked_group(group, optimizer, bool(facts)) for group in saved_groups]
    keys = _keys(saved_groups, optimizer.param_groups, tensors)
    entries = [packed["state"].get(key, {}) for key in keys]
    _check_entries(entries, optimizer, tensors, bool(facts))
    store = optimizer._new_store(tensors, dict(zip(tensors.params, entries, strict=True)))
    gossip = optimizer._gossip
    if gossip is None or "network" not in facts:
        return Unpacked(groups, store, Progress(), None)
    outbox = Outbox(tensors.layout, optimizer._wire_dtype(store), store.device, gossip.sends_moment)
    for name, vector in _kept_vectors(optimizer, outbox).items():
        for index, entry in enumerate(entries):
            view = tensors.layout.view(vector, index)
            if name in entry and entry[name].shape == view.shape:
                view.copy_(entry[name])
            elif not tensors.frozen[index]:
                raise ValueError(f"the checkpoint lacks {name} for parameter {index}")
        if not vector.isfinite().all():
            outbox.last.not_finite.fill_(1)
    return Unpacked(groups, store, Progress(**facts["progress"]), outbox)


def _kept_vectors(optimizer: "GossipOptimizer", outbox: Outbox) -> dict[str, Tensor]:
    """The parts of the last message that a later step reads."""
    main = outbox.last.vector if optimizer.phases[0].mixes else None
    vectors = zip(_SENT, (main, outbox.last.moment), strict=True)
    return {name: vector for name, vector in vectors if vector is not None}


def _keys(saved: Sequence[Any], groups: Sequence[Any], tensors: Tensors) -> list[Any]:
    """The key in the checkpoint's state of each of the optimizer's parameters."""
    key_by_id = {
        id(param): key
        for saved_group, group in zip(saved, groups, strict=True)
        for key, param in zip(saved_group["params"], group["params"], strict=True)
    }
    return [key_by_id[id(param)] for param in tensors.params]


def _network_facts(optimizer: "GossipOptimizer", gossip: Gossip) -> dict[str, Any]:
    graph = gossip.peer.graph
    return {
        "graph": graph.digest,
        "graph name": graph.name,
        "client": gossip.peer.rank,
        **optimizer._terms(),
    }


def _checked_facts(groups: Sequence[Any], optimizer: "GossipOptimizer") -> dict[str, Any]:
    """The facts that fastkl saved. A checkpoint of torch's own has none."""
    if _FACTS not in groups[0]:
        return {}
    try:
        facts: dict[str, Any] = json.loads(groups[0][_FACTS])
        version, algorithm = facts["format"], facts["algorithm"]
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(f"the checkpoint's {_FACTS!r} entry is damaged: {error}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, and this fastkl reads "
            f"{FORMAT_VERSION}: upgrade fastkl"
        )
    if algorithm != type(optimizer).__name__:
        raise ValueError(f"the checkpoint is for {algorithm}, not {type(optimizer).__name__}")
    if "network" not in facts:
        return facts
    saved = facts["network"]
    if optimizer._gossip is None:
        raise ValueError(
            f"the checkpoint is client {saved['client']}'s on the graph {saved['graph name']}, "
            "but this optimizer has no peer"
        )
    own = _network_facts(optimizer, optimizer._gossip)
    if saved["graph"] != own["graph"]:
        raise ValueError(
            f"the checkpoint is for another graph: {saved['graph name']}, not {own['graph name']}"
        )
    for name, value in own.items():
        if name != "graph name" and saved.get(name) != value:
            raise ValueError(f"the checkpoint is for {name} {saved.get(name)!r}, not {value!r}")
    return facts


def _checked_group(saved: Mapping[str, Any], optimizer: "GossipOptimizer", own: bool) -> Any:
    group = {key: value for key, value in saved.items() if key not in (_FACTS, *_TORCH_ONLY)}
    if not own:
        if "exp_avg" not in optimizer._state_names() or "betas" not in group:
            raise ValueError(
                f"the checkpoint is for another algorithm than {type(optimizer).__name__}. Of "
                "torch's own, only AdamW's loads, into KLAdam or EuclideanAdam"
            )
        if saved.get("amsgrad"):
            raise ValueError("the checkpoint uses amsgrad, which fastkl does not implement")
        if not group.pop("decoupled_weight_decay", True) and group["weight_decay"]:
            raise ValueError("the checkpoint uses Adam's coupled weight decay, not AdamW's")
        if "amsgrad" not in saved:
            raise ValueError(f"the checkpoint is not AdamW's: its group has {sorted(saved)}")
    if missing := [k for k in optimizer.defaults if k not in group and k not in _TORCH_ONLY]:
        raise ValueError(f"a parameter group in the checkpoint lacks {missing}")
    optimizer._check_group(group)
    return group


def _check_entries(
    entries: Sequence[Mapping[str, Any]], optimizer: "GossipOptimizer", tensors: Tensors, own: bool
) -> None:
    required = {"step", *optimizer._state_names()}
    for index, entry in enumerate(entries):
        # torch keeps no state for a parameter that never had a gradient.
        if not entry and (tensors.frozen[index] or not own):
            continue
        if missing := required - set(entry):
            raise ValueError(f"the checkpoint lacks {sorted(missing)} for parameter {index}")
        if foreign := set(entry) - required - {"residual", *_SENT}:
            raise ValueError(f"the checkpoint is for another algorithm: it holds {sorted(foreign)}")
        for name, value in entry.items():
            if name != "step" and not (isinstance(value, Tensor) and value.is_floating_point()):
                raise ValueError(f"the checkpoint's {name} for parameter {index} is not a tensor")
        if not float(entry["step"]) >= 0:
            raise ValueError(f"the checkpoint's step for parameter {index} is {entry['step']}")
