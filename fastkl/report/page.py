"""The report as one page that needs no other file."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from fastkl.report import diagnostics, figures
from fastkl.report.results import METRICS, SCORES, ResultTable
from fastkl.training import methods
from fastkl.training.baselines import FOLDER
from fastkl.training.evaluation import MOST_SITES, Comparison, Evaluation
from fastkl.training.site_comparison import SiteComparison

_MOST_DRAWN = 200


class Picture(NamedTuple):
    """A captioned image, which is None if there was nothing to draw."""

    caption: str
    png: bytes | None


class RunDetails(NamedTuple):
    """What the page shows of one run. One from before format 3 has no comparison."""

    name: str
    seed: int
    diverged: bool
    guarantee: str | None
    selected: dict[str, Any] | None
    comparison: Comparison | None
    pictures: list[Picture]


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
        sections = [(t, list(_runs(t)), [p for p in _pictures(t, images) if p.png]) for t in tables]
    return environment.get_template("page.html").render(sections=sections).encode()


def _runs(table: ResultTable) -> Iterator[RunDetails]:
    """The first seed of each of a user's own runs, apart from the baselines."""
    cells = {} if table.scale else table.in_row(table.rows[0])
    firsts = {name: cell.runs[0] for name, cell in cells.items() if cell.runs[0].joint is None}
    for name in sorted(firsts, key=lambda n: not (firsts[n].folder.path / FOLDER).exists()):
        run, comparison, pictures = firsts[name], None, []
        if joint := Evaluation.of_run(run.folder):
            comparison = Comparison(run.folder, joint)
            matrix = diagnostics.confusion(joint.overall.confusion, joint.classes)
            pictures = [
                Picture("ROC curves", diagnostics.roc(joint)),
                Picture("Confusion matrix", matrix),
                Picture(
                    "Calibration, which is perfect on the diagonal", diagnostics.calibration(joint)
                ),
            ]
        yield RunDetails(
            name,
            run.config.seed,
            bool(run.result.get("diverged")),
            run.result.get("guarantee"),
            run.result.get("selected"),
            comparison,
            [picture for picture in pictures if picture.png],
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
        counts = [client.get("counts") for client in partition["clients"]]
        # A coordinator is told no site's counts.
        if all(counts) and counts not in drawn:
            drawn.append(counts)
            caption = "Labels per client, in the first run" + (f" of: {row}" if table.scale else "")
            if score == "auc":
                caption += ". An image counts for its rarest finding"
            yield Picture(caption, figures.label_distribution(partition))
        configs = [run.config for run in firsts.values() if not run.config.is_baseline]
        if run.folder.member is not None and len(counts) == 1:  # One site's view has no graph.
            configs = []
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
            caption = f"Held-out images of {row}: " if table.scale else "Held-out images: "
            caption += "the true mask in white, and the prediction in cyan"
            if any(len(run.folder.read("partition.json")["shape"]) == 4 for run in firsts.values()):
                caption += ". Each volume has an axial, coronal and sagittal slice"
            yield Picture(caption, figures.segmentations(firsts))
