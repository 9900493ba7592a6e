"""Who can learn what of a site, in words that follow from the study's settings."""

from collections.abc import Iterator

from fastkl.deployment.study import Study
from fastkl.training.config import Config

_AUTHORITY = "This trusts the network's authority to certify only the sites' own keys"
_SUBTRACTION = "Whoever knows a sum's other terms can subtract them, as either site can of two."


def lines(study: Study) -> Iterator[str]:
    config = study.config
    if study.card is not None:
        yield "The coordinator learns when each site is connected. No model or update is sent."
        yield _scores(study)
        yield "No noise is added to the scores, and no ε covers them."
        return
    unit = "patients" if config.privacy == "patient" else "images"
    yield (
        f"Every member learns each site's name, its number of {unit} and when it is connected, "
        "and gets the final model."
    )
    yield from _through_a_server(config) if config.federated else _between_sites(config)
    yield _scores(study)
    if config.select:
        yield "Each site chooses thresholds on validation images, and keeps them in its own model."
    yield _noise(config)


def _between_sites(config: Config) -> Iterator[str]:
    if config.method == "RelayAdam":
        yield "The coordinator can read no site's gradient, nor their sum unless it is a site too."
        yield f"Every site learns the sum of the gradients in each step. {_SUBTRACTION}"
    else:
        yield "The coordinator can't read what the sites send each other."
        yield "A site's neighbours read its weights, and so can work out its gradients."
    yield "Every member is told when a site's gradient is not finite, or its loss is hopeless."
    yield "For an average, or to catch up, any site may be sent another's model and state."
    yield f"{_AUTHORITY}, and the coordinator to say truly who is present."


def _through_a_server(config: Config) -> Iterator[str]:
    sent = ["update"] if config.privacy != "none" else ["update", "training loss"]
    if config.method == "FedAlign":
        sent.append("pixel statistics")
    what = " and ".join(filter(None, [", ".join(sent[:-1]), sent[-1]]))
    if config.secure:
        yield f"The coordinator reads each site's {what} only in a sum of two sites or more."
        yield f"{_AUTHORITY}, and the coordinator not to ask for sums that differ by one site."
    else:
        yield f"The coordinator reads each site's own {what}, since secure is off."
    if config.privacy == "none":
        yield "It is told when a site's update is not finite or too large, and so counts as zero."
    one_class = config.data == "classes" and not config.labels
    if config.label_aware and one_class:
        yield "It reads the class shares, and each class's pixel statistics, only in a masked sum."
    yield f"Every site gets each round's model, which follows from the sum. {_SUBTRACTION}"
    if config.balances and config.clips_samples and one_class:
        yield "Each site sends its noised class counts likewise, and all learn the pooled shares."
    if config.method == "FedRDN":
        yield "Every member learns the mean and the deviation of each site's pixels."


def _scores(study: Study) -> str:
    split = "validation" if study.config.validation else "test"
    if study.share_scores == "none":
        return f"No {split} score leaves a site."
    start = "The coordinator is sent"
    if not study.config.federated and study.card is None:
        start += " each site's training loss, and"
    if study.share_scores == "images":
        return f"{start} each {split} image's label and prediction, without its name."
    withheld = f"Counts under {study.smallest_count} are withheld."
    if study.smallest_count == 1:
        withheld = "No count is withheld, however small."
    return f"{start} each site's totals over its {split} images. {withheld}"


def _noise(config: Config) -> str:
    if config.privacy == "none":
        return "No noise is added, so whoever reads an update, a sum or a model may recover images."
    budget = f"ε = {config.epsilon:g} at δ = {config.delta:g}"
    if config.privacy == "paper":
        return f"Each site adds noise for {budget} in each release. Nothing limits the total ε."
    unit = {"patient": "patient", "record": "image, but not each patient", "client": "site"}
    adder = "Each site adds all of its noise."
    if config.secure and (config.privacy == "client" or config.method == "FedSGD"):
        adder = "The sites share the noise, which trusts the coordinator and all but one of them."
    elif config.privacy == "client":
        adder = "The coordinator adds the noise, and reads the updates without it."
    return (
        f"Noise protects each {unit[config.privacy]}, within a budget of {budget}. {adder} "
        "It covers the training, and no test score."
    )
