import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fastkl import PeerError, privacy
from fastkl.federated import FedAlign, Federation, PaperPrivacy, Privacy
from fastkl.federated.modes import record_level
from tests.federated import mock_server
from tests.federated.federations import WHOLE, dataset, federation, trained, weights
from tests.federated.test_label_aware import MIXES, aligned, disagreement, scene, sites

pytestmark = pytest.mark.filterwarnings("ignore:with . clients", "ignore:.*several records")

DEFAULT, PLAIN, AWARE = (FedAlign(2, label_aware=each) for each in (None, False, True))
INTEGERS = torch.arange(4) % 2


@pytest.mark.parametrize(
    ("targets", "outputs", "aware"),
    [
        (INTEGERS, 3, True),
        (INTEGERS[:, None].byte(), 2, True),
        (INTEGERS, 1, False),
        (INTEGERS, 10_001, False),
        (INTEGERS.float(), 2, False),
        (INTEGERS[:, None].expand(4, 3), 3, False),
        (INTEGERS.view(4, 1, 1).expand(4, 2, 2), 2, False),
    ],
    ids=["classes", "a column", "counts", "too many", "regression", "findings", "masks"],
)
@pytest.mark.parametrize("method", [None, DEFAULT])
def test_it_is_on_where_each_image_has_one_class(method, targets, outputs, aware):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, outputs))
    data = [TensorDataset(torch.rand(4, 1, 2, 2), targets)] * 2
    assert Federation(model, F.mse_loss, data, method, rounds=1)._state.label_aware is aware


def test_a_subclass_must_ask_and_a_number_of_classes_does():
    class Mine(FedAlign):
        pass

    assert [each.label_aware for each in (Mine(), Mine(label_aware=True))] == [False, True]
    assert FedAlign(classes=3).label_aware


@pytest.mark.parametrize(
    "protection",
    [
        None,
        Privacy("record", 3, 1e-5, seed=0),
        Privacy("patient", 3, 1e-5, seed=0),
        Privacy("client", 3, 1e-5, seed=0),
        PaperPrivacy(3, 1e-5, seed=0),
    ],
)
def test_it_trains_and_pays_as_if_it_had_been_asked_for(protection):
    data = sites(2)
    for each in data:
        each.patients = [index // 2 for index in range(len(each))]
    default, asked = (aligned(method, data, privacy=protection) for method in (DEFAULT, AWARE))
    assert torch.equal(weights(default), weights(asked))
    assert (default._state.spent, default.guarantee) == (asked._state.spent, asked.guarantee)


@pytest.mark.parametrize(("began", "other"), [(PLAIN, AWARE), (DEFAULT, PLAIN)])
def test_a_resumed_run_goes_on_as_it_began(began, other, tmp_path):
    next(federation(began, folder=tmp_path, rounds=2).run())
    with pytest.raises(ValueError, match="label_aware"):
        federation(other, folder=tmp_path, rounds=2)
    resumed = trained(DEFAULT, folder=tmp_path, rounds=2)
    assert resumed._state.label_aware is (began is DEFAULT)
    assert torch.equal(weights(resumed), weights(trained(began, rounds=2)))


@pytest.mark.parametrize("protection", [None, Privacy("client", 3, 1e-5)])
def test_class_shares_leave_a_site_only_under_masks(protection):
    site, masked = mock_server.Site(0, DEFAULT, protection, False), []
    for request, arguments in mock_server.transcript(DEFAULT, protection, False):
        if request == "statistics" and arguments["keys"]:
            with pytest.raises(PeerError, match="a key of its own"):
                site.answer(request, {**arguments, "keys": None})
        reply = site.answer(request, arguments)
        if request == "statistics":
            masked.append(reply["upload"].dtype == torch.int64)
    # Without privacy the first pass is plain FedAlign's, which holds nothing of the labels.
    assert masked == ([True] if protection else [False] + [True] * 8)


def test_a_site_that_is_alone_sends_no_class_shares():
    assert len(aligned(DEFAULT, sites()[:1])._state.statistics) == 4


def test_a_server_cannot_turn_it_on():
    site = mock_server.Site(0, PLAIN, None, False)
    hello, (_, start), *_ = mock_server.transcript(PLAIN, None, False)
    site.answer(*hello)
    with pytest.raises(PeerError, match="label-aware"):
        site.answer("start", {**start, "label_aware": True})


def test_privacys_noise_does_not_make_alike_sites_differ():
    alike = [TensorDataset(*scene(mix, 20, seed)) for seed, mix in enumerate(MIXES)]
    default, plain = (
        disagreement(aligned(method, alike, privacy=Privacy("record", 3, 1e-5, seed=0)), [abs] * 4)
        for method in (DEFAULT, PLAIN)
    )
    assert default < plain / 3


def test_a_large_site_spends_less_on_statistics_unless_its_run_began_with_more(
    tmp_path, monkeypatch
):
    def spent(folder, rounds_then):
        options = {"privacy": Privacy("record", 3, 1e-5), "folder": tmp_path / folder, **WHOLE}
        options |= {"datasets": [dataset(0, 100)], "rounds": 2}
        for _ in zip(range(rounds_then), federation(DEFAULT, **options).run(), strict=False):
            pass
        monkeypatch.setattr(record_level, "_ENOUGH_FOR_STATISTICS", 50)
        run = trained(DEFAULT, **options)
        assert (run.rounds_done, run.guarantee.epsilon) == (2, pytest.approx(3))
        return max(noise for noise, *_ in run._state.spent["0"])

    assert spent("earlier", 1) == privacy.calibrate(0.35 * 3, 2, 1e-5)
    assert spent("new", 0) == privacy.calibrate(50 / 100, 2, 1e-5)
