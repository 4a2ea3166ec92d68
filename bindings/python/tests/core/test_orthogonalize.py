import numpy as np
import pytest
from support import require
from support.reference import JORDAN, error, newton_schulz, random

import meshmuon


class OnlyDlpack:
    """An array that hides the buffer protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (16, 16), (1, 9)])
def test_a_matrix_follows_the_reference_and_is_left_alone(shape):
    x = random(*shape)
    result = meshmuon.orthogonalize(x)
    assert result.dtype == np.float32
    assert error(result, newton_schulz(x)) < 1e-4
    np.testing.assert_array_equal(x, random(*shape))


def test_each_matrix_of_a_batch_is_on_its_own():
    x = random(2, 3, 8, 20)
    result = meshmuon.orthogonalize(x)
    for index in np.ndindex(2, 3):
        assert error(result[index], newton_schulz(x[index])) < 1e-4


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_default_eps_makes_the_scale_irrelevant(scale):
    x = random(32, 16)
    assert error(meshmuon.orthogonalize(x * np.float32(scale)), newton_schulz(x)) < 1e-4


def test_options_reach_the_iteration():
    x = random(8, 20)
    rows = [JORDAN, (2.0, -1.5, 0.5)]
    result = meshmuon.orthogonalize(x, ns_steps=3, coefficients=rows, eps=100.0)
    assert error(result, newton_schulz(x, [*rows, rows[0]], eps=100.0)) < 1e-4
    converged = meshmuon.orthogonalize(x, ns_steps=8, coefficients="polar_express")
    assert error(converged @ converged.T, np.eye(8)) < 1e-3


@pytest.mark.parametrize("cut", [np.transpose, lambda x: x[::-1, ::2], lambda x: x[2:9, 3:]])
def test_any_strides_are_read(cut):
    x = cut(random(12, 20))
    assert error(meshmuon.orthogonalize(x), newton_schulz(x)) < 1e-4


def test_it_works_in_place_through_dlpack():
    x = random(8, 20)
    wrapped = OnlyDlpack(x)
    assert meshmuon.orthogonalize(wrapped, out=wrapped) is wrapped
    assert error(x, newton_schulz(random(8, 20))) < 1e-4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_result_has_the_inputs_type(dtype):
    x = random(8, 20).astype(require("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    result = meshmuon.orthogonalize(x)
    assert result.dtype == x.dtype
    assert error(result, newton_schulz(x)) < 5e-3


def test_nested_lists_are_taken():
    assert (
        error(meshmuon.orthogonalize([[1, 2, 3], [4, 5, 7]]), newton_schulz([[1, 2, 3], [4, 5, 7]]))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (random(5), {}, ValueError, "dimension"),
        (random(4, 4).astype(np.complex64), {}, TypeError, "use float32"),
        (random(4, 4).astype(">f4"), {}, TypeError, "use float32"),
        (random(4, 4), {"out": random(4, 5)}, ValueError, "shape"),
        (random(4, 4), {"out": np.broadcast_to(np.float32(0), (4, 4))}, ValueError, "read-only"),
        (random(4, 4), {"coefficients": "cubic"}, ValueError, "polar_express"),
        (random(4, 4), {"coefficients": (1, 2)}, ValueError, "three numbers"),
        (random(4, 4), {"ns_steps": 1000}, ValueError, "ns_steps"),
        (random(4, 4), {"ns_steps": 2.5}, TypeError, "ns_steps"),
        (random(4, 4), {"lr": 1}, TypeError, "lr"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, options, kind, message):
    with pytest.raises(kind, match=message):
        meshmuon.orthogonalize(x, **options)
