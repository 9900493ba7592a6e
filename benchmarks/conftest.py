import pytest

_LINES = []


@pytest.fixture
def report():
    return _LINES.append


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("one client's step: medians of interleaved rounds")
    for line in _LINES:
        terminalreporter.write_line(line)
