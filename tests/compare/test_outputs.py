import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from pytest_onnxcompat.compare.outputs import are_identical, compare_outputs, least_atol
from tests.compare.arrays import compare, normal, problem

seeded = settings(derandomize=True, deadline=None, database=None)
shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
FLOATS = [np.float16, np.float32, np.float64]


@seeded
@given(npst.arrays(st.sampled_from([*FLOATS, np.int64, np.uint8, np.bool_]), shapes))
def test_anything_equals_itself(array):
    assert not problem(array.copy(), array)
    assert not problem(array.copy(), array, rtol=0, atol=0, min_cosine=1)


@seeded
@given(npst.arrays(st.sampled_from(FLOATS), shapes.filter(all)), st.data())
def test_misplaced_nan_or_infinity_fails_at_any_tolerance(expected, data):
    actual = expected.copy()
    index = data.draw(st.integers(0, expected.size - 1))
    actual.flat[index] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf]))
    assume(not np.array_equal(actual, expected, equal_nan=True))
    for tolerance in ({}, {"rtol": 1e9, "atol": 1e9}, {"min_cosine": 0.01}):
        assert "same places" in problem(actual, expected, **tolerance)
        assert "same places" in problem(expected, actual, **tolerance)


@seeded
@given(st.integers(-30, 30), st.integers(0, 199))
def test_default_is_equally_sharp_at_every_magnitude(exponent, index):
    expected = normal(10, 20) * np.float32(10.0**exponent)
    assert not problem(expected * np.float32(1 + 2e-5), expected)
    actual = expected.copy()
    actual.flat[index] += 10.0 ** (exponent - 3)
    assert "1 of 200 differ" in problem(actual, expected)


@seeded
@given(st.floats(0, 0.1), st.floats(0, 0.1), st.floats(0, 0.1))
def test_explicit_tolerance_agrees_with_assert_close(rtol, atol, noise):
    expected = normal(30).astype(np.float64)
    actual = expected + noise * expected[::-1]
    is_close = torch.allclose(torch.tensor(actual), torch.tensor(expected), rtol=rtol, atol=atol)
    assert is_close == (not problem(actual, expected, rtol=rtol, atol=atol))


@seeded
@given(npst.arrays(np.int64, 5, elements=st.integers(-(2**63), 2**63 - 2)))
def test_integers_match_exactly_under_a_tolerance_for_the_whole_test(expected):
    actual = expected + np.array([0, 0, 1, 0, 0])
    assert f"at [2]: got {actual[2]}, expected {expected[2]}" in problem(
        actual, expected, rtol=1, atol=9
    )


def test_tolerance_that_names_an_integer_output_applies():
    assert not problem(np.uint8([0, 255]), np.uint8([1, 254]), rtol=0, atol=1, output="y")
    assert problem(np.uint8([0]), np.uint8([255]), rtol=0, atol=1, output="y")


def test_structure_shape_and_dtype_come_before_values():
    x = normal(2, 3)
    assert problem(x[None], x) == "wrong shape of 'y': got [1, 2, 3], expected [2, 3]"
    assert problem(x.astype(np.float64), x) == "wrong dtype of 'y': got float64, expected float32"
    messages = [fault.message for fault in compare_outputs({"z": x}, {"y": x}).faults]
    assert messages == ["unexpected outputs 'z', beside 'y'", "output 'y' is missing"]


def test_float64_near_its_limits():
    huge = np.array([1e308, -1.7e308, 1e307])
    assert not problem(huge * (1 + 1e-12), huge)
    assert problem(-huge, huge)
    assert problem(huge * (1 + 1e-5), huge)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_allows_a_few_steps_only(dtype):
    expected, step = normal(100).astype(dtype), float(ml_dtypes.finfo(dtype).eps)
    assert not problem((expected * (1 + 3 * step)).astype(dtype), expected)
    assert problem((expected * (1 + 30 * step)).astype(dtype), expected)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("is_added", [False, True])
def test_mask_hides_no_error(fill, is_added):
    masked = normal(8, 8) > 0

    def logits(values):
        return np.where(masked, values * is_added + np.float32(fill), values)

    values = normal(8, 8)[::-1]
    assert not problem(logits(values + np.float32(1e-6)), logits(values))
    assert problem(logits(values + np.float32(2e-3)), logits(values))


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_boxes_hide_no_wrong_score(axes):
    expected = np.random.default_rng(0).random((50, 5), np.float32) * np.float32([640] * 4 + [1])
    assert not problem(
        (expected + np.float32([1e-3] * 4 + [1e-6])).transpose(axes), expected.transpose(axes)
    )
    assert problem(
        (expected + np.float32([0] * 4 + [2e-3])).transpose(axes), expected.transpose(axes)
    )


def test_one_box_hides_no_wrong_score():
    expected = np.float32([[310, 420, 95, 160, 0.8]])
    assert problem(expected + np.float32([0, 0, 0, 0, 0.02]), expected)


def test_values_that_are_small_by_chance_or_cancellation_raise_no_alarm():
    assert not problem(np.float32([1, -2, 3, 1e-5 + 1e-5]), np.float32([1, -2, 3, 1e-5]))
    spectrum = np.stack([normal(9), normal(9) * 1e-8])
    assert not problem(spectrum * np.float32([[1], [-3]]), spectrum)


def in_float16(actual, expected):
    return compare_outputs({"y": actual}, {"y": expected}, types={"y": "float16"}).faults


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("dead", [0, 3])
def test_feature_of_an_embedding_may_be_small_by_chance(rows, dead):
    expected = normal(rows, 384)
    expected[:, 7], expected[:, 9 : 9 + dead] = 1e-5, 1e-30
    actual = expected + normal(rows, 384, seed=1) * 1e-3 * (expected > 1e-30)
    actual[0, 7] = 3e-3
    assert not in_float16(actual, expected)
    actual[0, 7] = 2e-2
    assert in_float16(actual, expected)


@pytest.mark.parametrize(("pixels", "scores"), [(4, 1), (4, 80), (136, 1)])
def test_one_row_of_pixels_hides_no_wrong_score(pixels, scores):
    is_score = np.arange(pixels + scores)[None] >= pixels
    expected = np.float32((2 + np.tanh(normal(*is_score.shape))) * np.where(is_score, 0.3, 100))
    rounded = expected * np.float32(1 + 1e-6)
    assert not problem(rounded, expected)
    assert problem(rounded + is_score * np.float32(5e-3), expected)
    assert in_float16(expected.astype(np.float16) + is_score * np.float32(0.5), expected)


def test_second_opinion():
    exact = normal(100).astype(np.float64)

    def off_by(error):
        return (exact + error).astype(np.float32)

    forgiven = compare(off_by(-5e-3), off_by(1e-3), exact)
    assert not forgiven.faults
    assert forgiven.only_rounding[0].backend_error < 10 * forgiven.only_rounding[0].eager_error
    assert problem(off_by(-2e-2), off_by(1e-3), exact)
    assert "ill-conditioned" in problem(off_by(0), off_by(0.1), exact)
    assert problem(off_by(-5e-3), off_by(1e-3), exact, rtol=0, atol=1e-3)


def test_cosine_also_bounds_the_norm():
    expected = normal(1000)
    assert not problem(expected + 0.05 * expected[::-1], expected, min_cosine=0.99)
    assert "cosine similarity 0.8" in problem(
        expected + 0.6 * expected[::-1], expected, min_cosine=0.99
    )
    assert "ratio of norms 2 " in problem(expected * 2, expected, min_cosine=0.99)
    assert problem(expected * 0, expected, min_cosine=0.99)
    assert problem(expected, expected * 0, min_cosine=0.99)


def test_error_map_shows_where_errors_lie():
    expected = np.ones((1, 2, 3, 200), np.float32)
    actual = expected.copy()
    actual[0, 1, 2, -1] = 99
    assert compare(actual, expected).results[0].error_map == ("0" * 50, "0" * 50, "0" * 49 + "9")


def test_figures_of_a_result():
    expected = np.float32([3, -3, 3, -3])  # so each is measured against 6
    close, far = (compare(expected + np.float32([0, e, 0, 0]), expected) for e in (3e-4, 3))
    [result] = close.results
    figures = (result.max_abs_error, result.max_scaled_error, result.share_of_limit)
    assert figures == pytest.approx((3e-4, 5e-5, 0.5), rel=1e-2)
    assert (
        "worst at [1]: got 0.0, expected -3.0; difference 3, limit 0.0006" in far.faults[0].message
    )
    assert compare(expected * np.nan, expected).results[0].max_scaled_error is None


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(np.float64, 1e-7), (np.float32, 1e-4), (np.float16, 1e-2), (ml_dtypes.bfloat16, 8e-2)],
)
def test_documented_factors(dtype, factor):
    ones = np.ones(4, dtype)
    assert least_atol(ones) == pytest.approx(factor)
    assert not problem(np.full(4, 1 + 1.8 * factor, dtype), ones)
    assert problem(np.full(4, 1 + 2.2 * factor, dtype), ones)


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.bfloat16])
def test_smallest_step_is_allowed_where_all_is_zero(dtype):
    zeros, step = np.zeros(3, dtype), float(ml_dtypes.finfo(dtype).smallest_subnormal)
    assert not problem(np.full(3, step, dtype), zeros)
    assert problem(np.full(3, 2 * step, dtype), zeros)


def test_least_atol_is_that_of_the_smallest_group():
    expected = np.repeat(np.float32([[50], [2]]), 40_000, axis=1)
    assert least_atol(expected) == least_atol(expected.T) == pytest.approx(2e-4)


def test_group_is_told_by_its_largest_values():
    expected = np.float32([[0, 10, 10, 10, 10], [0, 1, 1, 1, 1]])
    assert least_atol(expected) == pytest.approx(1e-4 * 0.8**0.5)


def test_few_small_values_have_a_tenth_of_the_scale_or_join_the_next_group():
    def scale(*small):
        return 1e4 * least_atol(np.float32([*small, *[5] * (10_000 - len(small))]))

    assert scale(1e-3) == pytest.approx(0.5, rel=1e-3)
    assert scale(1e-3, 0.3, 0.3, 0.3) == pytest.approx((0.27 / 4) ** 0.5, rel=1e-3)


def test_figures_of_a_cosine():
    expected = np.float32([1, 0, 0])
    found = compare(np.float32([0.6, 0.8, 0]), expected, min_cosine=0.9)
    assert "cosine similarity 0.6 " in found.faults[0].message
    assert (found.results[0].share_of_limit, found.results[0].differing) == pytest.approx((2, 2))


def test_error_map_of_integers_has_at_most_32_rows():
    expected = np.zeros((64, 2), np.int64)
    actual = expected + (np.arange(128) == 127).reshape(64, 2)
    assert compare(actual, expected).results[0].error_map == ("00",) * 31 + ("09",)


def test_error_map_has_two_levels_to_a_power_of_ten():
    actual = np.float32([0, 2, 5, 20])
    assert compare(actual, 0 * actual, rtol=0, atol=1).results[0].error_map == ("0123",)


def test_both_parts_of_a_tolerance_must_hold():
    expected = normal(100)
    assert problem(expected * 1.01, expected, rtol=0, atol=1e-3, min_cosine=0.5)
    assert problem(-expected, expected, rtol=0, atol=99, min_cosine=0.5)


def test_text():
    assert "wrong dtype" in problem(np.array(["1"]), np.array([1]))
    assert not problem(np.array(["a", "b"], object), np.array(["a", "b"]))
    assert "got 'c', expected 'b'" in problem(np.array(["a", "c"]), np.array(["a", "b"]))


def test_identical_means_names_shapes_and_values():
    x = np.float32([1, np.nan])
    assert are_identical({"y": x.copy()}, {"y": x})
    for other in ({"y": x, "z": x}, {"y": x[None]}, {"y": x[::-1]}, {"y": np.float32([1, 2])}):
        assert not are_identical(other, {"y": x})
    assert not are_identical({"y": x, "z": -x}, {"y": x, "z": x})
