"""The report as one page that needs no other file."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from fastkl.report import diagnostics, figures
from fastkl.report.results import METRICS, SCORES, ResultTable, SavedRun
from fastkl.training import methods
from fastkl.training.baselines import FOLDER
from fastkl.training.evaluation import MOST_SITES, Comparison, Evaluation
from fastkl.training.site_comparison import SiteComparison

_MOST_DRAWN = 200
_CREDITS = {
    "cifar10": "CIFAR-10: Krizhevsky, Nair and Hinton.",
    "cifar100": "CIFAR-100: Krizhevsky, Nair and Hinton.",
    "mnist": "MNIST: LeCun, Cortes and Burges.",
    "fashion-mnist": "Fashion-MNIST: Xiao, Rasul and Vollgraf.",
    "kvasir-seg": "Kvasir-SEG: Jha et al., Simula, for research and education only.",
}


class Picture(NamedTuple):
    """A captioned image, which is None if there was nothing to draw."""

    caption: str
    png: bytes | None
    legend: Mapping[str, str] = {}


class RunDetails(NamedTuple):
    """What the page shows of one run. One from before format 3 has no comparison."""

    name: str
    seed: int
    diverged: bool
    guarantee: str | None
    selected: dict[str, Any] | None
    comparison: Comparison | None
    pictures: list[Picture]


class Section(NamedTuple):
    """A table with its pictures. A study has `progress`, and a user's own runs have `runs`."""

    table: ResultTable
    pictures: list[Picture]
    runs: Sequence[RunDetails] = ()
    progress: Sequence[Picture] = ()


def html(tables: Sequence[ResultTable], images: bool = False) -> bytes:
    """A report gets passed around, so it shows patients' `images` only when asked."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"METRICS": METRICS, "SCORES": SCORES, "MOST_SITES": MOST_SITES}
    environment.globals["SiteComparison"] = SiteComparison
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    with figures.styled():
        sections = [_section(table, images) for table in tables]
    used = {run.config.data for table in tables for run in table.runs}
    credits = [credit for data, credit in _CREDITS.items() if data in used]
    return environment.get_template("page.html").render(sections=sections, credits=credits).encode()


def _section(table: ResultTable, images: bool) -> Section:
    if (run := table.member) is None:
        return Section(table, _drawn(_pictures(table, images)), list(_runs(table)))
    pictures = list(_diagnostics(run.evaluation)) if run.evaluation else []
    pictures += [_segmentations("Held-out images", {run.site: table.runs[0]})] if images else []
    curves = [figures.progress(run, run.headline or metric) for metric in run.metrics[:1]]
    progress = [Picture("The score in the course of training", *curve) for curve in curves]
    return Section(table, _drawn(pictures), progress=_drawn(progress))


def _drawn(pictures: Iterable[Picture]) -> list[Picture]:
    return [picture for picture in pictures if picture.png]


def _diagnostics(joint: Evaluation) -> Iterator[Picture]:
    yield Picture("ROC curves", diagnostics.roc(joint))
    yield Picture("Confusion matrix", diagnostics.confusion(joint.overall.confusion, joint.classes))
    yield Picture("Calibration, which is perfect on the diagonal", diagnostics.calibration(joint))


def _segmentations(subject: str, runs: Mapping[str, SavedRun]) -> Picture:
    caption = f"{subject}: the true mask in white, and the prediction in cyan"
    if any(len(run.folder.read("partition.json")["shape"]) == 4 for run in runs.values()):
        caption += ". Each volume has an axial, coronal and sagittal slice"
    caption += ". Share this page only as you may share these images"
    return Picture(caption, figures.segmentations(runs))


def _runs(table: ResultTable) -> Iterator[RunDetails]:
    """The first seed of each of a user's own runs, apart from the baselines."""
    cells = {} if table.scale else table.in_row(table.rows[0])
    firsts = {name: cell.runs[0] for name, cell in cells.items() if cell.runs[0].joint is None}
    for name in sorted(firsts, key=lambda n: not (firsts[n].folder.path / FOLDER).exists()):
        run = firsts[name]
        joint = Evaluation.of_run(run.folder)
        yield RunDetails(
            name,
            run.config.seed,
            bool(run.result.get("diverged")),
            run.result.get("guarantee"),
            run.result.get("selected"),
            Comparison(run.folder, joint) if joint else None,
            _drawn(_diagnostics(joint)) if joint else [],
        )


def _pictures(table: ResultTable, images: bool) -> Iterator[Picture]:
    scores = [metric for metric in table.metrics if metric in SCORES]
    # A run from before format 3 has no balanced accuracy.
    shared = [m for m in scores if all(m in run.result for run in table.runs)]
    score = next(iter(shared or scores), None)
    if score is None:
        return
    caption = "Learning curves, as means over the runs"
    if any(run.joint for run in table.runs):
        caption += ". A site alone is drawn at the length of the joint run"
    yield Picture(caption, figures.curves(table, score))
    if table.scale:
        caption = "The score against ε, with standard deviations"
        yield Picture(caption, figures.against_epsilon(table, score))
    yield Picture(
        "Consensus error: a weight's mean squared distance from the clients' average",
        figures.curves(table, "consensus_error"),
    )
    drawn: list[object] = []
    for row in table.rows:
        firsts = {column: cell.runs[0] for column, cell in table.in_row(row).items() if cell.runs}
        if not firsts:
            continue
        run = next(iter(firsts.values()))
        partition = run.folder.read("partition.json")
        counts = [client["counts"] for client in partition["clients"]]
        if counts not in drawn:
            drawn.append(counts)
            caption = "Labels per client, in the first run" + (f" of: {row}" if table.scale else "")
            if score == "auc":
                caption += ". An image counts for its rarest finding"
            yield Picture(caption, figures.label_distribution(partition))
        configs = [run.config for run in firsts.values() if not run.config.is_baseline]
        gossiping = [config for config in configs if config.method in methods.DECENTRALIZED]
        if (
            gossiping
            and len(counts) <= _MOST_DRAWN
            and (gossiping[0].graph, len(counts)) not in drawn
        ):
            drawn.append((gossiping[0].graph, len(counts)))
            graph = methods.GRAPHS[gossiping[0].graph](len(counts))
            yield Picture(f"The graph: {graph.name}", figures.network(graph))
        if images:
            yield _segmentations("Held-out images" + (f" of {row}" if table.scale else ""), firsts)
