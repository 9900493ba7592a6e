"""Quasi-global momentum, as a baseline."""

from fastkl.ops import Phase
from fastkl.ops import reference_rules as rules
from fastkl.optim.engine import docstrings
from fastkl.optim.gossip_sgd import MOMENTUM, MomentumOptimizer


@docstrings.shared
class QGM(MomentumOptimizer):
    """Quasi-global momentum (Lin et al., 2021): the momentum follows how the weights moved,
    averaging included, so it points where the network is going.

        x′ = Σ wᵢⱼ(xⱼ − lr·(gⱼ + βmⱼ));  m ← βm + (1 − β)(x − x′)/lr

    Args:
        {params}
        {sgd}
        {network}

    Raises:
        {raises}

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> peer = fastkl.simulate(fastkl.topology.ring(1), samples=[100])[0]
        >>> optimizer = fastkl.QGM(model.parameters(), lr=0.1, peer=peer)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1
    """

    phases = (
        Phase(rules.qgm_step, MOMENTUM, gradient=True, publishes=True, kernel="qgm_step"),
        Phase(rules.qgm_mix, MOMENTUM, mixes="weights", kernel="qgm_mix"),
    )
    reset_on_change = ()
