import pytest

from tests.network.support import Gossip, make_network


@pytest.fixture
def gossip(tmp_path):
    """Makes a network with these settings, and starts its hub. All is closed after the test."""
    made = []

    def start(sites=3, **settings):
        made.append(Gossip(make_network(tmp_path / f"{len(made)}", sites, **settings)))
        return made[-1]

    yield start
    for network in made:
        network.close()
