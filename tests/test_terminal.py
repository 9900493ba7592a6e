"""Names reach the terminal as plain text."""

import io
import sys

import pytest
import typer

import fastkl
from fastkl.cli import app, terminal
from fastkl.cli.status import StatusDisplay
from fastkl.network import SiteStatus, Status
from fastkl.training.config import parse
from tests.data.formats import write_classes
from tests.training import command

NAME = "a\x1b[8m\x1b]0;b\x07\x9b\r\u202e[conceal]:cat:"
SHOWN = r"a\x1b[8m\x1b]0;b\x07\x9b\r\u202e[conceal]:cat:"


class Screen(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    monkeypatch.setattr(sys, "stderr", screen)
    return screen


def assert_harmless(printed):
    assert not any(code in printed for code in ("\x1b[8m", "\x1b]", "\x07", "\x9b", "\u202e"))


@pytest.mark.filterwarnings("default")
def test_a_classs_name_in_tables_and_warnings_under_a_progress_bar(tmp_path, monkeypatch):
    write_classes(tmp_path / "images", ["cat", NAME], 10)
    (tmp_path / "images" / "cat" / f"note {NAME}.txt").write_text("no image")
    screen = on_a_terminal(monkeypatch)
    words = [
        "-v",
        "train",
        "--data",
        "classes",
        "--clients",
        "2",
        "--epochs",
        "1",
        "--model",
        "mlp",
        "--size",
        "8",
    ]
    app([*words, f"--root={tmp_path}/images", f"--out={tmp_path}/{NAME}"], standalone_mode=False)
    printed = screen.getvalue()
    assert_harmless(printed)
    assert "\x1b[?25l" in printed, "the bar was not shown"
    assert all(each in printed for each in (f"\n{SHOWN}  ", f"note {SHOWN}", f"/{SHOWN}\n"))


@pytest.mark.parametrize("words", [["report", NAME], ["info", NAME], [f"--{NAME}"]], ids=range(3))
def test_errors_and_usage_errors(words, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    result = command.fastkl(*words)
    assert result.exit_code
    assert "[conceal]:cat:" in result.stderr
    assert "\x1b" not in result.output
    assert_harmless(result.output)


def test_a_line_break_in_a_name_forges_no_message_or_row(capsys):
    assert "\nSaved" not in command.fails("report", "a\nSaved it")
    terminal.show_table(["Class", "Images"], [["a\nb", "1"], ["\x1b", "2"]])
    assert capsys.readouterr().out.split("\n")[1:3] == [r"a\nb   1     ", r"\x1b   2     "]


def test_the_coordinators_live_view_and_what_is_printed_above_it(monkeypatch):
    screen = on_a_terminal(monkeypatch)
    status = Status(1, NAME, 1, [SiteStatus(NAME, True, False, 0, 0, None)])
    with terminal.plain_output(), StatusDisplay(parse({"data": "mnist"}, "the test")) as display:
        display.follow(lambda: status)
        typer.echo(f"above {NAME}", color=True)
    printed = screen.getvalue()
    assert_harmless(printed)
    assert all(each in printed for each in (f"above {SHOWN}", f"sites  {SHOWN}", f"\n{SHOWN}  "))


def test_real_names_stay_and_what_cannot_be_encoded_is_escaped():
    names = "Zürich\u00a0Süd 肺炎 می\u200cخواهم שלום\t\\x"
    assert terminal.plain(names, "utf-8") == names
    assert terminal.plain("é肺\udce9", "latin-1") == r"é\u80ba\udce9"


def test_the_version():
    assert command.succeeds("--version") == f"fastkl {fastkl.__version__}\n"
