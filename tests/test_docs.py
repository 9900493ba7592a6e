import re
import shlex
from pathlib import Path

import pytest

from tests.data.formats import write_classes
from tests.recipes.command import succeeds

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "index.md"
"""Its blocks make one script. On the other pages, each block stands alone."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastkl ")]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in blocks(page, "python")
        if page != TUTORIAL
    ],
)
def test_an_example_trains_or_checks_itself(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    if "\nassert " not in code:
        assert names["optimizer"].steps if "optimizer" in names else names["federation"].rounds_done
        assert all(param.isfinite().all() for param in names["model"].parameters())


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_a_pages_commands_run(page, standard_data, tmp_path, monkeypatch):
    """On generated data, and the long ones cut short."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(standard_data)
    for folder in ("images", "hospitals/north", "hospitals/south"):
        write_classes(tmp_path / folder)
    for settings in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(settings)
    for command in commands(page):
        if "all" in command and "--estimate" not in command:
            command[command.index("all")] = "costs"
        shorter = {
            "reproduce": ["--scale=smoke", "--jobs=1"],
            "study": ["--steps=1", "--jobs=1", "--method=SGP", "--dataset=fashion-mnist"],
        }
        if command[:2] == ["study", "deep"]:
            shorter["study"] = ["--steps=1", "--method=QGM", "--no-compile"]
        assert succeeds(*command, *shorter.get(command[0], []))


def test_the_tutorial_reaches_the_accuracy_that_it_promises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(TUTORIAL, "python")), names := {})
    accuracy = names["accuracy"]
    assert accuracy(names["alone"]) < 0.5
    assert min(accuracy(names["shared"]), accuracy(names["served"])) > 0.9
    assert (tmp_path / "digits.pt").exists()


def test_the_guarantee_that_is_quoted_is_the_one_printed(capsys):
    page = ROOT / "docs" / "privacy.md"
    exec(blocks(page, "python")[0], {})
    quoted = re.findall(r"^> (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert capsys.readouterr().out.strip() == " ".join(quoted)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
