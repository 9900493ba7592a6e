"""The log of what is sent stays small, and leaves nothing out."""

import datetime
import json
import random
from collections import Counter

import pytest
import torch

from fastkl.network import load_member, sent_log
from fastkl.network.messages import Outgoing
from tests.network.support import make_network

FULL = sent_log.IN_FULL


class Log:
    def __init__(self, tmp_path):
        self.file, self._member = tmp_path / "sent.jsonl", load_member(tmp_path / "net" / "site0")
        self.log = sent_log.SentLog(self._member, self.file)

    def send(self, value, what="update", to=("a",), times=1):
        for _ in range(times):
            self.log.message(what, list(to), message := Outgoing(value, 2**20))
        return message.size

    def lines(self):
        return [json.loads(line) for line in self.file.read_bytes().splitlines()]


@pytest.fixture
def log(tmp_path, monkeypatch):
    make_network(tmp_path, 1)
    monkeypatch.setattr(sent_log, "_now", lambda: noon(1))
    return Log(tmp_path)


def noon(day):
    return datetime.datetime(2026, 3, day, 12, tzinfo=datetime.UTC)


def test_it_stops_growing_and_counts_every_byte_to_every_receiver(log):
    rng, messages, sizes = random.Random(0), Counter(), Counter()
    for step in range(1500):
        if step == 500:
            settled = log.file.stat().st_size
        to = rng.sample("abcdefgh", 4)
        value = {
            "id": f"{rng.random()}",
            "sites": to[: 1 + step % 3],
            "x": torch.ones(10 + step % 9),
        }
        size = log.send(value, f"gossip {step}.0", to)
        messages.update(to)
        sizes.update(dict.fromkeys(to, size))
    assert log.file.stat().st_size == settled
    for line in log.lines():
        for receiver in line["to"]:
            messages[receiver] -= line.get("messages", 1)
            sizes[receiver] -= line["bytes"]
    assert set(messages.values()) == set(sizes.values()) == {0}
    assert log.lines()[-1]["what"] == "gossip #.#"


@pytest.mark.parametrize(
    "change",
    [
        {"what": "scores"},
        {"to": ("a", "b")},
        {"value": {"x": torch.ones(3), "more": 1}},
        {"value": {"x": torch.ones(3).byte()}},
        {"value": {"x": torch.ones(3, 1)}},
        {"value": {"x": torch.ones(30)}},
        {"value": {"x": "a name"}},
    ],
    ids=str,
)
def test_anything_new_gets_a_line_of_its_own(log, change):
    usual = {"value": {"x": torch.ones(3)}}
    size = log.send(**usual, times=FULL + 2)
    log.send(**usual | change)
    log.send(**usual)
    *listed, counted, new = log.lines()
    assert (len(listed), counted["messages"], counted["bytes"]) == (FULL, 3, 3 * size)
    assert counted["content"] == {"x": {"tensor": ["float32", [3]]}}
    assert "messages" not in new


def test_relayed_messages_are_counted_by_sender_and_by_day(log, monkeypatch):
    for sender in ("site1", "site2") * (FULL + 5):
        log.log.record("relayed", ["a"], 7, **{"from": sender})
    monkeypatch.setattr(sent_log, "_now", lambda: noon(2))
    log.log.record("relayed", ["a"], 7, **{"from": "site1"})
    assert [(each["from"], each["until"][:10], each["bytes"]) for each in log.lines()[-3:]] == [
        ("site1", "2026-03-01", 35),
        ("site2", "2026-03-01", 35),
        ("site1", "2026-03-02", 7),
    ]


@pytest.mark.parametrize("rotate", [lambda f: f.unlink(), lambda f: f.write_bytes(b"")])
def test_a_rotated_or_shared_file_is_never_overwritten(log, tmp_path, rotate):
    log.send(1, times=FULL + 5)
    rotate(log.file)
    Log(tmp_path).send("from another process", times=FULL + 1)
    log.send(1, times=2)
    assert [line.get("messages") for line in log.lines()] == [None] * FULL + [1, 2]
    assert log.file.stat().st_mode & 0o777 == 0o600


def test_a_line_that_was_cut_off_does_not_spoil_the_next(log):
    log.file.write_text('{"format": 1, "ti')
    log.send(1, times=FULL + 2)
    _, *whole = log.file.read_text().splitlines()
    assert sum(json.loads(line).get("messages", 1) for line in whole) == FULL + 2
