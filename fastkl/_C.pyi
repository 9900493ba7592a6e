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

NORM_PARTS: int

def sum_squares(
    rows: tuple[int, int, int, bool], parts: int, place: tuple[int, int], /
) -> None: ...
def weighted_sum(
    rows: tuple[int, int, int, bool],
    scales: int,
    total: int,
    accumulate: bool,
    key: tuple[int, ...],
    first_stream: int,
    deviations: int,
    streams: int,
    hardened: bool,
    place: tuple[int, int],
    /,
) -> None: ...
def cuda_obstacle(device: int, /) -> str | None: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
