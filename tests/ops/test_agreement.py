"""Every back end against the reference in float64."""

import pytest
import torch

from fastkl import _C
from fastkl.ops import reference, select_backend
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


def check(work, run):
    twin = in_float64(work)
    grads = [None if grad is None else grad.clone() for grad in work.grads]
    run(work)
    reference.run(twin)
    layout, dtype = work.tensors.layout, work.steps.dtype
    assert work.steps.tolist() == twin.steps.tolist()
    for index, param in enumerate(work.tensors.params):
        exact = param.double()
        if param.itemsize == 2:
            exact = exact + layout.view(work.residual, index)
            assert torch.equal(exact.float().to(param.dtype), param)
        assert_near(exact, twin.tensors.params[index], dtype)
        for vector, expected in zip(work.state, twin.state, strict=True):
            assert_near(layout.view(vector, index), layout.view(expected, index), dtype)
        if work.outbox:
            vectors = [(box.vector, box.moment) for box in (work.outbox, twin.outbox)]
            for vector, expected in zip(*vectors, strict=True):
                if vector is not None:
                    views = layout.view(vector, index), layout.view(expected, index)
                    assert_near(*views, vector.dtype)
        assert grads[index] is None or torch.equal(work.grads[index], grads[index])
    assert not (work.outbox and work.outbox.not_finite)


def runner(target):
    return select_backend(target.backend, torch.device(target.device)).run


@pytest.mark.parametrize("name", PHASES)
def test_degrees_dtypes_and_shapes(name, target):
    cases = 9 if target == ("triton", "cpu") else 45
    for case in range(cases):
        seed = 100 * list(PHASES).index(name) + case
        work = random_pass(PHASES[name], seed, DTYPES[case % 5], case % 9, target.device)
        check(work, runner(target))


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def build(request):
    if request.param not in _C.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    _C.use_instruction_set(request.param)
    yield select_backend("cpu", torch.device("cpu")).run
    _C.use_instruction_set(_C.instruction_sets()[-1])


@pytest.mark.parametrize("name", PHASES)
def test_each_instruction_set(name, build):
    for case in range(20):
        check(random_pass(PHASES[name], case, DTYPES[case % 5], case % 9), build)


@pytest.mark.parametrize("name", ["expectation-2", "corrected_step-5", "corrected_mix-4"])
@pytest.mark.parametrize("wire", [torch.float32, torch.bfloat16])
def test_threads_and_streaming_stores_change_no_bit(name, wire, build):
    shapes = [(5,), (1100, 1001), (33, 1027), (2, 3)]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        work = random_pass(PHASES[name], 1, DTYPES[0], 2, shapes=shapes, moments=True, wire=wire)
        # Among a million moments, some lie so near a bfloat16 tie that float64 rounds otherwise.
        check(work, build) if wire == torch.float32 else build(work)
        results.append([*work.tensors.params, *work.state, *(work.outbox or ())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("position", [0, 1023, 1024, 1030])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_message_that_is_not_finite_is_marked(position, value, target):
    work = random_pass(PHASES["euclidean-2"], 0, DTYPES[0], 1, target.device, [(1031,)])
    work.tensors.params[0][position] = value
    runner(target)(work)
    assert work.outbox.not_finite == 1


def test_a_marked_message_is_never_mixed(target):
    work, without = (
        random_pass(PHASES["natural-2"], 3, DTYPES[0], 2, target.device, [(40,)]) for _ in range(2)
    )
    work.inbox.neighbours[1].main.fill_(float("nan"))[0] = 1
    own, neighbours, weights = without.inbox
    without = without._replace(inbox=type(without.inbox)(own, neighbours[:1], weights[:1]))
    runner(target)(work)
    runner(target)(without)
    assert torch.equal(work.tensors.params[0], without.tensors.params[0])


def test_a_message_of_another_length_reaches_no_kernel():
    work = random_pass(PHASES["mix-0"], 0, DTYPES[0], 1, shapes=[(40,)])
    work.inbox.neighbours[0] = work.inbox.own._replace(main=work.inbox.own.main[:-16])
    with pytest.raises(ValueError, match="made for other parameters"):
        select_backend("cpu", torch.device("cpu")).run(work)
