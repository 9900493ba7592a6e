"""A network's folders: making them, changing who belongs, and reading them."""

import json
import os
import shutil

import pytest

from fastkl.network import (
    Refused,
    add_site,
    create_network,
    load_member,
    renew_certificate,
    revoke_site,
)

ADDRESS = "study.example.org:7443"


@pytest.fixture
def net(tmp_path):
    (tmp_path / "study.toml").write_text("rounds = 3 # Few\n")
    create_network(
        tmp_path / "net", ["north", "St Mary's", "Zürich"], ADDRESS, study=tmp_path / "study.toml"
    )
    return tmp_path / "net"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_each_folder_describes_its_member(net):
    site, coordinator = load_member(net / "Zürich"), load_member(str(net / "coordinator"))
    assert (site.name, site.index, site.is_coordinator) == ("Zürich", 2, False)
    assert (coordinator.index, coordinator.is_coordinator) == (None, True)
    assert site.sites == coordinator.sites == ("north", "St Mary's", "Zürich")
    assert (site.address, coordinator.address, site.quorum) == (ADDRESS, "[::]:7443", 3)
    assert site.network_id == coordinator.network_id
    assert site.study.read_text() == "rounds = 3 # Few\n"
    assert load_member(net / "north", "[2001:db8::1]:1").address == "[2001:db8::1]:1"


def test_keys_are_their_owners_alone_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        create_network(tmp_path, ["a"], ADDRESS)
        add_site(tmp_path, "b")
        renew_certificate(tmp_path, "coordinator")
    finally:
        os.umask(before)
    keys = [file for file, text in contents(tmp_path).items() if b"PRIVATE KEY" in text]
    assert sorted(key.parent.name for key in keys) == ["a", "authority", "b", "coordinator"]
    assert len({key.read_bytes() for key in keys}) == 4
    assert {(k.stat().st_mode & 0o777, k.parent.stat().st_mode & 0o777) for k in keys} == {
        (0o600, 0o700)
    }
    (tmp_path / "a/key.pem").chmod(0o640)
    with pytest.raises(PermissionError, match="chmod 600"):
        load_member(tmp_path / "a")


def test_adding_a_site_changes_one_file_of_the_coordinators(net):
    before = contents(net)
    folder = add_site(net, "west")
    after = contents(net)
    assert [file for file in before if before[file] != after[file]] == [
        net / "coordinator/network.json"
    ]
    west = load_member(folder)
    assert (west.index, west.study_digests) == (3, load_member(net / "north").study_digests)
    with pytest.raises(ValueError, match="already a site"):
        add_site(net, "north")
    with pytest.raises(ValueError, match="case is ignored"):
        add_site(net, "North")
    assert contents(net) == after


def test_revoking_needs_no_authority_and_a_newer_list_of_sites_does_not_undo_it(net, tmp_path):
    host = shutil.copytree(net / "coordinator", tmp_path / "host" / "coordinator")
    revoke_site(host, "north")
    with pytest.raises(FileNotFoundError, match="only the authority"):
        add_site(host.parent, "west")
    add_site(net, "west")
    shutil.copy(net / "coordinator/network.json", host)
    assert (load_member(host).revoked, load_member(host).quorum) == ({0}, 3)
    renew_certificate(net, "north")
    shutil.copy(net / "coordinator/network.json", host)
    assert (load_member(host).revoked, load_member(net / "north").index) == (set(), 0)
    with pytest.raises(ValueError, match="must be one of"):
        revoke_site(net, "south")
    with pytest.raises(ValueError, match="not of the coordinator"):
        revoke_site(net / "north", "north")


def test_a_stated_quorum_stays_when_a_site_is_revoked(tmp_path):
    create_network(tmp_path, ["a", "b"], ADDRESS, quorum=2)
    revoke_site(tmp_path, "a")
    assert load_member(tmp_path / "coordinator").quorum == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(({"sites": [name]}, "can't be a site's name") for name in ("", "..", "a/b", "a\n", " a")),
        ({"sites": ["Coordinator"]}, "another folder"),
        ({"sites": ["x" * 65]}, "64 bytes"),
        ({"sites": []}, "from 1 to"),
        ({"sites": "north,east"}, "list of names"),
        *(({"address": a}, "a host and a port") for a in ("host", "h:0", "https://h:1", "h:65536")),
        ({"quorum": 3}, "only 2 sites"),
        ({"quorum": 0}, "at least 1"),
        ({"timeout": 0}, "positive"),
        ({"largest_message": 10}, "at least 1024"),
        ({"days": 10**9}, "at most"),
        ({"study": __file__}, "is not TOML"),
    ],
)
def test_bad_settings_make_nothing(tmp_path, arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        create_network(tmp_path / "net", **{"sites": ["a", "b"], "address": ADDRESS, **arguments})
    assert not (tmp_path / "net").exists()


def test_a_network_is_never_overwritten(net):
    before = contents(net)
    with pytest.raises(FileExistsError, match="not empty"):
        create_network(net, ["a"], ADDRESS)
    assert contents(net) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "upgrade fastkl"),
        ({"quorom": 2}, "unknown settings quorom"),
        ({"timeout": "30"}, "timeout must be a number"),
        ({"member": "Zürich"}, "can't pose as north"),
    ],
)
def test_an_edited_folder_is_checked(net, change, words):
    file = net / "north/network.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change))
    with pytest.raises((ValueError, Refused), match=words):
        load_member(net / "north")


def test_a_wrong_or_damaged_folder_is_named(net):
    with pytest.raises(FileNotFoundError, match="one of the folders in it"):
        load_member(net)
    shutil.copy(net / "north/key.pem", net / "Zürich")
    with pytest.raises(Refused, match="not the key of"):
        load_member(net / "Zürich")
    (net / "north/certificate.pem").write_text("nothing")
    with pytest.raises(ValueError, match=r"certificate\.pem is not a certificate"):
        load_member(net / "north")
    (net / "coordinator/revoked.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"revoked\.json"):
        load_member(net / "coordinator")
