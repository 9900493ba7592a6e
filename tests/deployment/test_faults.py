import pytest

from tests.deployment import faults


@pytest.mark.parametrize("scenario", ["private", "relay"])
def test_a_study_survives_a_fault_of_each_kind(scenario, tmp_path):
    drawn = [
        faults.Fault(2, "kill", "east", 0, 0),
        faults.Fault(4, "kill", "coordinator", 0, 0),
        faults.Fault(4, "stall", "north", 0, 1.5 * faults.SILENCE),
        faults.Fault(6, "cut", "coordinator", 0, 0),
        faults.Fault(6, "stall", "coordinator", 0, 1.5 * faults.SILENCE),
    ]
    assert faults.survive(tmp_path, scenario, drawn, steps=16)["faults"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("scenario", faults.SCENARIOS)
def test_a_study_survives_fifty_faults(scenario, tmp_path):
    found = faults.survive(tmp_path, scenario, faults.draw(50, range(151), seed=0), steps=200)
    assert found["faults"] == 50
