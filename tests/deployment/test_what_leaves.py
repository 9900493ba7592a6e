"""What the coordinator receives in a study, and what a site is told of that."""

import collections
import functools
import itertools
import pickle
import re

import numpy as np
import pytest
import scipy.stats
import torch

from fastkl.deployment import disclosure, record, scores
from fastkl.deployment.enrolment import Enrolment
from fastkl.network import load_member
from fastkl.network.frames import FrameKind, RawFrame
from fastkl.network.hub import Hub
from fastkl.training.folder import RunFolder
from fastkl.training.task import Classification
from tests.deployment import members
from tests.deployment.members import SITES, arguments, init, write_sites
from tests.deployment.test_study_file import read
from tests.training.command import fastkl, succeeds


def keep_every_frame(file):
    """In the coordinator's process, as gRPC hands them over."""
    handle = Hub._handle

    def kept(incoming):
        for raw in incoming:
            with file.open("ab") as stream:
                stream.write(pickle.dumps(raw))
            yield raw

    Hub._handle = lambda hub, who, incoming, cancel: handle(hub, who, kept(incoming), cancel)


def received(folder, **settings):
    """Returns each site's tensors as bytes, and all the JSON."""
    write_sites(folder)
    init(folder, method="FedAlign", rounds=2, **settings)
    tap = functools.partial(keep_every_frame, folder / "frames")
    commands = [members.start(folder, name) for name in SITES]
    members.finish([*commands, members.start(folder, "coordinator", prepare=tap)])
    tensors, texts = collections.defaultdict(bytes), []
    with (folder / "frames").open("rb") as stream:
        while stream.peek(1):
            frame = RawFrame.parse(pickle.load(stream))
            if frame.kind == FrameKind.CHUNK:
                tensors[frame.sender] += frame.body
            elif frame.kind in (FrameKind.PING, FrameKind.PONG):
                frame.number()
            else:
                texts.append(bytes(frame.body).decode())
    return list(tensors.values()), texts


def passes_for_uniform(content):
    """In each byte of a word. Masks can't be seeded, so chance fails it once in 10⁸ calls."""
    columns = np.frombuffer(content, np.uint8).reshape(-1, 8).T
    counts = [np.bincount(column, minlength=256) for column in columns]
    return scipy.stats.chisquare(counts, axis=1).pvalue.min() > 1e-9


def difference(one, other):
    return (np.frombuffer(one, np.uint64) - np.frombuffer(other, np.uint64)).tobytes()


def test_a_default_server_study_sends_the_coordinator_nothing_to_read(tmp_path):
    uploads, texts = received(tmp_path)
    assert len(uploads) == 3
    assert all(len(each) > 100_000 and passes_for_uniform(each) for each in uploads)
    assert all(passes_for_uniform(difference(*two)) for two in itertools.combinations(uploads, 2))
    for each in uploads:
        words = np.frombuffer(each, np.uint64)
        assert len(np.unique(words)) == len(words)
        # A mask that served in both rounds would cancel here.
        length = 8 * ((len(words) - 12) // 2)
        assert passes_for_uniform(difference(each[-length:], each[-2 * length : -length]))
    total = sum(np.frombuffer(each, np.uint64) for each in uploads)
    assert not passes_for_uniform(total.tobytes())
    # Only the settings hold a fraction, so no loss and no statistic went as text.
    assert not [t for t in texts if re.search(r"[:,\[] ?-?\d+\.\d", t) and "run_config" not in t]
    shared = "".join(text for text in texts if '"totals"' in text)
    assert min(int(count) for count in re.findall(r"[1-9]\d*", shared)) >= 5
    assert "count under 5 are withheld" in (tmp_path / "coordinator.log").read_text()
    succeeds("report", tmp_path / "runs")
    assert "balanced_accuracy" in RunFolder(tmp_path / "runs" / "north").read("result.json")


def test_the_same_check_fails_once_the_masks_are_off(tmp_path):
    uploads, _ = received(tmp_path, secure=False)
    assert [passes_for_uniform(each[: len(each) // 8 * 8]) for each in uploads] == [False] * 3


def outcomes(*cells):
    """Each class has a cell of (hits, misses)."""
    pairs = [
        (label, (label + wrong) % len(cells))
        for label, cell in enumerate(cells)
        for wrong, count in enumerate(cell)
        for _ in range(count)
    ]
    targets, predicted = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    return {"targets": targets, "logits": torch.eye(len(cells))[predicted]}


@pytest.mark.parametrize(
    ("cells", "sent"),
    [
        ([(20, 5), (7, 0)], {"images": 32, "class_images": [25, 7], "class_hits": [20, 7]}),
        ([(20, 5), (0, 0)], {"images": 25, "class_images": [25, 0], "class_hits": [20, 0]}),
        ([(20, 5), (2, 0)], {"images": 27, "hits": 22}),
        ([(20, 5), (9, 1)], {"images": 35, "hits": 29}),
        ([(20, 1), (9, 1)], {"images": 31}),
        ([(3, 0), (1, 0)], {}),
        ([(0, 0), (0, 0)], {"images": 0}),
    ],
)
def test_small_counts_are_withheld(cells, sent, tmp_path):
    message = scores.told(read(tmp_path), outcomes(*cells), None, True)
    assert message == {"totals": sent}
    assert scores.heard(Classification(("cat", "dog")), "east", message)[0].items() >= sent.items()


def test_no_subtraction_gives_a_small_count(tmp_path):
    study = read(tmp_path, smallest_count=3)
    for cells in itertools.product(itertools.product((0, 1, 2, 3, 7), repeat=2), repeat=2):
        sent = scores.told(study, outcomes(*cells), None, True)["totals"]
        known = [sent.get("images", 0), *sent.get("class_images", []), *sent.get("class_hits", [])]
        known += [sent["hits"], sent["images"] - sent["hits"]] if "hits" in sent else []
        known += list(np.subtract(sent.get("class_images", []), sent.get("class_hits", [])))
        assert not {1, 2} & set(known)


def test_a_patients_many_images_count_once(tmp_path):
    found, study = outcomes((10, 0), (6, 0)), read(tmp_path)
    patients = torch.tensor([*range(10), *[10] * 6])
    assert "class_images" in scores.told(study, found, None, True)["totals"]
    assert scores.told(study, found, patients, True)["totals"] == {"images": 16, "hits": 16}
    masks = dict.fromkeys(("true", "predicted", "hits"), torch.ones(6, 2, dtype=torch.int64))
    assert scores.told(study, masks, None, True)["totals"]["dice"] == pytest.approx(1)
    assert scores.told(study, masks, patients[-6:], True)["totals"] == {}


def test_a_score_over_all_sites_leaves_out_none_that_withheld_it():
    whole = {"images": 20, "class_images": [10, 10], "class_hits": [10, 5]}
    assert scores.summary([whole, {}])["balanced_accuracy"] == 75
    found = scores.summary([whole, {"images": 30, "hits": 25}])
    assert (found["accuracy"], "balanced_accuracy" in found) == (80, False)
    assert scores.summary([whole, {"images": 30}]).keys() == {"clients"}


def test_nor_does_it_outlast_the_answer_of_a_site_that_withholds(tmp_path):
    init(tmp_path)
    enrolment = Enrolment.of(load_member(tmp_path / "net" / "coordinator"))
    config = enrolment.study.config_with(root=str(tmp_path), device="cpu")
    with record.claimed(enrolment, config, run := RunFolder(tmp_path / "run")) as job:
        kept = record.Record(job, run)
        assert kept.add(0, {}, {"east": {"totals": {"images": 20, "hits": 15}}})["accuracy"] == 75
        kept.add(0, {}, {"west": {"totals": {"images": 30}}})
    assert "accuracy" not in run.metrics()[-1]


CLIENT = {"method": "FedAvg", "privacy": "client", "epsilon": 2}


@pytest.mark.parametrize(
    ("settings", "said", "unsaid"),
    [
        ({}, "can read no site's gradient|sum of the gradients|No noise|under 5", "neighbours"),
        ({"method": "KLAdam"}, "neighbours read its weights|training loss", "sum of the grad"),
        ({"method": "FedAvg"}, "update and training loss only in a sum", "site's own update"),
        ({"method": "FedAvg", "secure": False}, "reads each site's own update", "only in a sum"),
        ({"method": "FedAlign"}, "class shares|only in a masked sum", "deviation"),
        ({"method": "FedAlign", "label_aware": False}, "pixel statistics", "class shares"),
        ({"method": "FedRDN"}, "Every member learns the mean and the deviation", "class shares"),
        ({"privacy": "patient"}, "of patients|ε = 3 at δ = 1e-05|share the noise|No test", "loss"),
        ({"privacy": "record", "method": "FedAvg"}, "not each patient|all of its", "share the"),
        ({"privacy": "record", "secure": False}, "all of its noise|class counts", "share the"),
        ({"privacy": "record", "class_weights": "equal"}, "share the noise", "class counts"),
        (CLIENT, "each site, within a budget of ε = 2|share the noise", "without it"),
        (CLIENT | {"secure": False}, "reads the updates without it", "share"),
        (CLIENT | {"privacy": "paper"}, "Nothing limits the total", "budget"),
        ({"share_scores": "images"}, "each test image's label", "withheld"),
        ({"smallest_count": 1}, "No count is withheld", "Counts under"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_who_can_learn_what_follows_the_settings(settings, said, unsaid, tmp_path):
    text = "\n".join(disclosure.lines(read(tmp_path, **settings)))
    assert [words for words in said.split("|") if words not in text] == []
    assert unsaid not in text


def test_join_says_it_before_it_reads_an_image_or_connects(tmp_path):
    init(tmp_path)
    result = fastkl(*arguments(tmp_path, "north"))
    assert "there is no folder" in result.stderr
    assert all(line in result.stdout for line in disclosure.lines(read(tmp_path)))
    assert not (tmp_path / "net" / "north" / "sent.jsonl").exists()
