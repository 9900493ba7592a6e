"""A study that trains nothing: each site scores one finished model on its own test images."""

from pathlib import Path
from typing import Any

from fastkl.deployment import record, scores
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.record import Record
from fastkl.network import survey
from fastkl.training import external, metrics, scoring
from fastkl.training.folder import RunFolder
from fastkl.training.job import choose_device
from fastkl.training.predictor import load_model
from fastkl.training.task import Outcomes


def join(enrolment: Enrolment, root: Path, folder: RunFolder, **local: Any) -> None:
    """The run is finished once the coordinator has its scores."""
    member, study = enrolment.member, enrolment.study
    config = study.config_with(root=str(root), **local)
    folder.require_free_for(config, enrolment.identity)
    if folder.finished:
        return
    file = study.model_file
    with enrolment.claimed(folder, config, record.description(study, [member.name]), ""):
        seconds = folder.clock()
        predictor = load_model(file, model=config.model).to(choose_device(config.device))
        if member.name in predictor.sites:
            predictor = predictor.at_site(member.name)
        layout, earlier = config.data, RunFolder(file.parent)
        found = external.evaluate(predictor, earlier, root, layout, "test", config.columns).outcomes
        # Thresholds are a site's own, and would make the sites' scores those of different models.
        found.pop("decisions", None)
        own = {name: rows for name, rows in found.items() if name not in ("sites", "patients")}
        line = {"step": 0, "loss": None, **scoring.summary([own]), "seconds": seconds()}
        survey.tell(member, "evaluation", scores.told(study, own, found.get("patients"), last=True))
        folder.write_outcomes(found, study.task.classes, [member.name])
        folder.record(line)
        _finish(folder, line, found)


def serve(enrolment: Enrolment, folder: RunFolder) -> None:
    """A finished one goes on for the sites that were missed."""
    member, study = enrolment.member, enrolment.study
    config = study.config_with(root=str(member.folder), device="cpu")
    folder.require_free_for(config, enrolment.identity)
    if folder.finished and not folder.read("result.json")["unconfirmed"]:
        return
    with record.claimed(enrolment, config, folder) as job:
        kept = Record(job, folder)
        line: dict[str, Any] = next(iter(folder.metrics()), {"heard": []})
        for name, message in survey.collect(member, "evaluation", study.timeout, line["heard"]):
            line = kept.add(0, {"heard": sorted({*line["heard"], name})}, {name: message})
        awaited = [name for site, name in enumerate(member.sites) if site not in member.revoked]
        line["unconfirmed"] = [name for name in awaited if name not in line["heard"]]
        _finish(folder, line, (folder.outcomes() or [{}])[0])


def _finish(folder: RunFolder, line: dict[str, Any], outcomes: Outcomes) -> None:
    auc = {"auc": metrics.mean_auc(outcomes)} if "logits" in outcomes else {}
    folder.write("result.json", line | auc | {"diverged": False})
