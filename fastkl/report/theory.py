"""The table and the figures of the papers' claims."""

import math
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from fastkl.experiments.theory.claims import Finding
from fastkl.report import figures, studies

_ACROSS = 3


def table(by_paper: Mapping[str, Sequence[Finding]]) -> str:
    sections = []
    for paper, findings in by_paper.items():
        rows = [["Statement", "Quantity", "Against", "Case", "Claim", "Measured", "Verdict"]]
        for each in findings:
            statement, y, x, *_ = each.claim
            judged = each.criterion, f"{each.measured:z,.2f}", _verdict(each)
            rows.append([statement, y, x, each.case, *judged])
        sections.append(f"## {paper}\n\n{studies.table(rows)}\n")
    return "\n".join(sections)


@matplotlib.rc_context(figures.STYLE)
def figure(findings: Sequence[Finding]) -> bytes:
    """A panel for each claim, with a line for each case."""
    claims = list(dict.fromkeys(each.claim for each in findings))
    down = math.ceil(len(claims) / _ACROSS)
    picture = Figure((3.3 * _ACROSS, 3.3 * down), layout="constrained")
    for place, claim in enumerate(claims, 1):
        axes = picture.add_subplot(down, _ACROSS, place)
        axes.set(title=claim.statement, xlabel=claim.x, ylabel=claim.y)
        axes.set_xscale("log" if claim.log_x else "linear")
        axes.set_yscale("log" if claim.log_y else "linear")
        for each in (each for each in findings if each.claim == claim):
            marker = "." if len(each.x) < 10 else ""
            (line,) = axes.plot(
                each.x, each.y, marker=marker, label=f"{each.case}: {_verdict(each)}"
            )
            axes.plot(each.x, each.claimed, ":", color=line.get_color())
        for axis in axes.xaxis, axes.yaxis:
            if axis.get_scale() == "log":
                _label(axis)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.25), frameon=False, fontsize=8)
        axes.grid(alpha=0.25)
    key = [Line2D([], [], color="black"), Line2D([], [], color="black", linestyle=":")]
    picture.legend(key, ["Measured", "Claimed"], loc="outside upper right", ncols=2, frameon=False)
    return figures.png(picture)


def _label(axis: Axis) -> None:
    """A short logarithmic axis may hold no power of ten."""
    low, high = axis.get_view_interval()
    if high < 30 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _verdict(finding: Finding) -> str:
    return "holds" if finding.holds else "fails"
