import numpy as np

def step(
    phase: str,
    rows: np.ndarray,
    walks: np.ndarray,
    settings: np.ndarray,
    state_dtype: int,
    bfloat16_messages: bool,
    state: list[int],
    steps: int,
    residual: int,
    neighbours: list[tuple[int, int, float]],
    own_moment: int,
    outbox: int,
    outbox_moment: int,
    loss_scale: float,
    overflow: bool,
    threads: int,
    /,
) -> None: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
