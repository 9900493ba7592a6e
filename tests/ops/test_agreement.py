"""Every back end against the reference in float64."""

import inspect
import zlib

import pytest
import torch

from fastkl import _C
from fastkl.ops import ParamSet, reference_rules
from tests.ops.passes import PHASES, in_float64, random_pass

DTYPES = [
    [torch.float32],
    [torch.float64],
    [torch.bfloat16],
    [torch.float16],
    [torch.float32, torch.bfloat16, torch.float16],
]
# In units of the largest value: some 20 roundings, or one for a bfloat16 message.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.bfloat16: 2**-7}


def assert_near(actual, expected, dtype):
    if expected.numel():
        scale = max(1.0, expected.abs().max().item())
        error = (actual.double() - expected.double()).abs().max().item()
        assert error <= TOLERANCE[dtype] * scale


def check(work, backend):
    twin, params = in_float64(work), work.params.params
    grads = [None if param.grad is None else param.grad.clone() for param in params]
    work.run(backend)
    twin.run("reference")
    (layout, steps, vectors, residual), outbox = work.state, work.args.outbox
    assert steps.tolist() == twin.state.steps.tolist()
    for index, param in enumerate(params):
        exact = param.double()
        if param.itemsize == 2:
            exact = exact + layout.view(residual, index)
            assert torch.equal(exact.float().to(param.dtype), param)
        assert_near(exact, twin.params.params[index], steps.dtype)
        for name, vector in vectors.items():
            expected = twin.state.vectors[name]
            assert_near(layout.view(vector, index), layout.view(expected, index), steps.dtype)
        assert grads[index] is None or torch.equal(param.grad, grads[index])
    if outbox:
        sent = work.message_format.layout
        boxes = [(box.vector, box.moment) for box in (outbox, twin.args.outbox)]
        for vector, expected in zip(*boxes, strict=True):
            for index in sent.members if vector is not None else ():
                assert_near(sent.view(vector, index), sent.view(expected, index), vector.dtype)
        assert not outbox.not_finite


def test_every_rule_is_among_the_phases_found():
    rules = {name for name, value in vars(reference_rules).items() if inspect.isfunction(value)}
    public = {name for name in rules if not name.startswith("_")}
    assert {phase.function.__name__ for phase in PHASES.values()} == public
    assert {"expectation-2", "corrected_step-5", "corrected_bank-5"} <= set(PHASES)


@pytest.mark.parametrize("name", PHASES)
def test_degrees_dtypes_and_shapes(name, target):
    """The interpreter takes the very cases that a GPU does: each dtype with each degree."""
    for case in range(45):
        seed = zlib.crc32(name.encode()) + case
        work = random_pass(PHASES[name], seed, DTYPES[case % 5], case % 9, target.device)
        check(work, target.backend)


@pytest.mark.parametrize("name", ["expectation-2", "natural-2"])
def test_a_frozen_parameter_publishes_the_moment_that_its_state_gives(name, target):
    work = random_pass(PHASES[name], 0, DTYPES[0], 2, target.device, [(40,)], True, torch.float32)
    work.params.params[0].grad = None
    work = work._replace(params=ParamSet(work.params.params, [0]))
    work.state.steps.fill_(1e6)
    work.state.vectors["exp_avg"].fill_(100)
    work.state.vectors["exp_avg_sq"].fill_(0.5)
    work.run(target.backend)
    # The precision is the prior's 0.5 and three samples' 0.5.
    expected = 0.5 if name == "expectation-2" else 2
    assert work.args.outbox.moment[:40].tolist() == pytest.approx([expected] * 40)


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def build(request):
    if request.param not in _C.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    _C.use_instruction_set(request.param)
    yield "cpu"
    _C.use_instruction_set(_C.instruction_sets()[-1])


@pytest.mark.parametrize("name", PHASES)
def test_each_instruction_set(name, build):
    for case in range(20):
        check(random_pass(PHASES[name], case, DTYPES[case % 5], case % 9), build)


@pytest.mark.parametrize("name", ["expectation-2", "corrected_step-4", "corrected_step-5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_and_streaming_stores_change_no_bit(name, dtype, build):
    shapes = [(1100, 1001), (5,), (33, 1027), (2, 3)]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        work = random_pass(PHASES[name], 1, [dtype], 2, "cpu", shapes, True, dtype)
        # Among a million moments, some lie so near a bfloat16 tie that float64 rounds otherwise.
        check(work, build) if dtype == torch.float32 else work.run(build)
        results.append([*work.params.params, *work.state.buffers(), *(work.args.outbox or ())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("position", [0, 1023, 1024, 1030])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_message_that_is_not_finite_is_marked(position, value, dtype, target):
    work = random_pass(PHASES["euclidean-2"], 1, [dtype], 1, target.device, [(1031,)])
    work.params.params[0][position] = value
    work.run(target.backend)
    assert work.args.outbox.not_finite == 1
    assert not work.params.params[0][position].isfinite()


def test_a_marked_message_is_never_mixed(target):
    work, without = (
        random_pass(PHASES["natural-2"], 3, DTYPES[0], 2, target.device, [(40,)]) for _ in range(2)
    )
    work.args.inbox.neighbours[1].main.fill_(float("nan"))[0] = 1
    del without.args.inbox.neighbours[1], without.args.inbox.weights[1]
    work.run(target.backend)
    without.run(target.backend)
    assert torch.equal(work.params.params[0], without.params.params[0])


def test_a_message_of_another_length_reaches_no_kernel():
    work = random_pass(PHASES["mix-0"], 0, DTYPES[0], 1, shapes=[(40,)])
    own, neighbours, *_ = work.args.inbox
    neighbours[0] = own._replace(main=own.main[:-16])
    with pytest.raises(ValueError, match="made for other parameters"):
        work.run("cpu")
