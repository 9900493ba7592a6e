"""The commands in docs/deployment.md, on the loopback interface and with a tiny network."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import tomli_w

from fastkl.deployment.enrolment import Enrolment
from fastkl.network import load_member
from tests.data.formats import write_classes
from tests.deployment import members
from tests.network.support import free_port
from tests.training.command import succeeds
from tests.training.weights import tiny_pretrained

GUIDE = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")


def command(start, **changes):
    (line,) = re.findall(rf"(?:^|`)fastkl ({start}[^`\n]*)", GUIDE, re.MULTILINE)
    for old, new in changes.items():
        assert old in line
        line = line.replace(old, str(new))
    return shlex.split(line)


def request(site, sent_as):
    said = succeeds(*command("network request", north=site))
    shutil.copy(f"{site}/request.pem", sent_as)
    return set(said.splitlines())


def receive(site):
    shutil.copytree(f"net/{site}", site, dirs_exist_ok=True)
    return succeeds(*command("network show", north=site)).splitlines()


def run_study(folder, serving, joining, out):
    started = [members.Command(folder / "serve.log", *command(f"serve net/coordinator {serving}"))]
    for site in ("north", "east"):
        changes = {"north": site, "/data/images": f"images/{site}", out: f"{out}-{site}"}
        words = command(f"join north {joining}", **changes)
        started.append(members.Command(folder / f"{site}.log", *words))
    members.finish(started)
    assert members.same_weights(folder / out, folder / f"{out}-east")


def test_the_guides_steps_give_every_member_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = tomllib.loads(re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[0])
    tiny_pretrained(tmp_path)
    study |= {"model": "timm:test_resnet", "weights": "published.safetensors", "size": 8}
    Path("study.toml").write_text(tomli_w.dumps(study | {"rounds": 1}))
    loopback = {"study.example.org:7443": f"127.0.0.1:{free_port()}"}
    Path("requests").mkdir()
    asked = {site: request(site, f"requests/{site}.pem") for site in members.SITES}
    answer = succeeds(*command("network init study.toml", **loopback))
    assert {key.parent.name for key in Path("net").glob("*/key.pem")} == {
        "authority",
        "coordinator",
    }
    shown = {site: receive(site) for site in members.SITES}
    for site, (own, *common) in shown.items():
        (fingerprint,) = re.findall("(?:[0-9a-f]{4} ?){8}", own)
        assert f"The key of {site} is {fingerprint}." in set(answer.splitlines()) & asked[site]
        assert common == succeeds("network", "show", "net/coordinator").splitlines()[1:]
        assert common[-1].endswith("east, north, west")
    Path("published.safetensors").unlink()
    succeeds(*command("network init --revoke"))
    for site in ("north", "east"):
        write_classes(tmp_path / "images" / site, study["classes"], 5)
    assert "fits the study" in succeeds(*command("check study", **{"/data/images": "images/north"}))
    run_study(tmp_path, "--out", "--root", "run")
    # Another method and rate, from the pretrained weights in the folders.
    del study["rounds"]
    Path("second.toml").write_text(tomli_w.dumps(study | {"method": "RelayAdam", "epochs": 1}))
    run_study(tmp_path, "--study", "--study", "run2")
    assert "The cap is ε = 8" in succeeds(*command("network budget"))
    assert "To use it" in succeeds(*command("compare run", run="run-north"))
    assert "10 predictions" in succeeds(
        *command("predict run", **{"/data/new-images": "images/north"})
    )
    succeeds(*command("report run"))
    Path("west/key.pem").unlink()
    for site, change in ("south", "add"), ("west", "renew"):
        request(site, f"{site}.pem")
        assert "holds no key" in succeeds(*command(f"network init --{change}"))
        assert receive(site)[-1].endswith("east, north, west, south")


def test_the_guides_private_study_is_accepted(tmp_path):
    study = tomllib.loads(re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])
    tiny_pretrained(tmp_path)
    study |= {"model": "timm:test_resnet", "weights": "published.safetensors", "size": 8}
    members.init(tmp_path, **study)
    found = Enrolment.of(load_member(tmp_path / "net" / "north")).study
    assert (found.share_scores, found.config.method, found.config.secure) == (
        "none",
        "FedSGD",
        True,
    )
