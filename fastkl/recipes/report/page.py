"""The report as one page that needs no other file."""

import base64
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2

from fastkl.recipes import methods
from fastkl.recipes.report import figures
from fastkl.recipes.report.results import METRICS, SCORES, ResultTable

_MOST_DRAWN = 200


class Picture(NamedTuple):
    """A captioned image, which is None if there was nothing to draw."""

    caption: str
    png: bytes | None


def html(tables: Sequence[ResultTable]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    with figures.styled():
        sections = [(table, [p for p in _pictures(table) if p.png]) for table in tables]
    template = environment.get_template("page.html")
    return template.render(sections=sections, METRICS=METRICS, SCORES=SCORES).encode()


def _pictures(table: ResultTable) -> Iterator[Picture]:
    score = next((metric for metric in table.metrics if metric in SCORES), None)
    if score is None:
        return
    yield Picture(
        "The score against ε, with standard deviations", figures.against_epsilon(table, score)
    )
    yield Picture("Learning curves, as means over the runs", figures.curves(table, score))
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
        if (counts := [client["counts"] for client in partition["clients"]]) not in drawn:
            drawn.append(counts)
            caption = f"Labels per client, in the first run of: {row}"
            yield Picture(caption, figures.label_distribution(partition))
        gossiping = [r.config for r in firsts.values() if r.config.method in methods.DECENTRALIZED]
        if (
            gossiping
            and len(counts) <= _MOST_DRAWN
            and (gossiping[0].graph, len(counts)) not in drawn
        ):
            drawn.append((gossiping[0].graph, len(counts)))
            graph = methods.GRAPHS[gossiping[0].graph](len(counts))
            yield Picture(f"The graph: {graph.name}", figures.network(graph))
        caption = f"Test images of {row}: the true mask in white, and the prediction in cyan"
        yield Picture(caption, figures.segmentations(firsts))
