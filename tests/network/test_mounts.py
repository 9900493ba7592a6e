"""Folders as a container has them."""

import pytest

from fastkl.network import create_network, load_member, request_certificate
from fastkl.network.hub import Hub
from fastkl.network.uplink import Uplink
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from tests.network.support import PATIENCE, make_network


def as_secret(folder, mode):
    """As Kubernetes mounts one: each file is a link into a hidden folder."""
    (data := folder.with_name(f"{folder.name}-secret") / "..data").mkdir(parents=True)
    for file in folder.iterdir():
        (data / file.name).write_bytes(file.read_bytes())
        (data / file.name).chmod(mode)
        (data.parent / file.name).symlink_to(f"..data/{file.name}")
    return data.parent


def volume(folder):
    (folder / "lost+found").mkdir(0o700, parents=True)
    return folder


@pytest.mark.parametrize("mode", [0o400, 0o440], ids=oct)
def test_members_connect_from_secrets_and_write_nothing_there(tmp_path, mode):
    net = make_network(tmp_path, 1)
    coordinator, site = (as_secret(net / name, mode) for name in ("coordinator", "site0"))
    before = set(net.rglob("*"))
    hub = Hub(coordinator, "gossip", tmp_path / "coordinator.jsonl")
    uplink = Uplink(site, "gossip", tmp_path / "site.jsonl")
    assert uplink.connect(wait=PATIENCE)
    uplink.close()
    hub.close()
    assert set(net.rglob("*")) == before


@pytest.mark.parametrize("mode", [0o444, 0o644, 0o404, 0o640, 0o660, 0o460], ids=oct)
def test_a_key_that_is_open_to_more_is_refused(tmp_path, mode):
    with pytest.raises(PermissionError, match="mount it with mode 0400 or 0440"):
        load_member(as_secret(make_network(tmp_path, 1) / "site0", mode))


def test_keys_are_made_on_fresh_volumes_from_mounted_requests(tmp_path):
    request = request_certificate(volume(tmp_path / "north"), "north")
    (sent := tmp_path / "requests").mkdir()
    (sent / "north.pem").write_bytes(request.read_bytes())
    out = volume(tmp_path / "net")
    create_network(out, ["north"], "127.0.0.1:7443", requests=as_secret(sent, 0o444))
    assert {each.name for each in out.iterdir()} == {
        *("authority", "coordinator", "north", "lost+found")
    }


def test_a_run_may_begin_on_a_fresh_volume_and_beside_the_sent_log(tmp_path):
    run, config = RunFolder(volume(tmp_path)), parse({"data": "mnist"}, "the test")
    (tmp_path / "sent.jsonl").touch()
    with run.claimed(config, {}):
        assert run.exists
    (tmp_path / "run.json").rename(tmp_path / "notes.txt")
    with pytest.raises(FileExistsError, match="files that are not a run"):
        run.require_free_for(config)
