import datetime
import math

import numpy as np
import pytest
import torch

from hybrid.htm import CategoryEncoder, DateEncoder, JoinedEncoder, RandomScalarEncoder, ScalarEncoder

DAY = 86_400


def ones(bits):
    return [row.nonzero().flatten().tolist() for row in bits]


def test_a_scalar_slides_and_is_clamped():
    bits = ScalarEncoder(10, 17, size=10, active=3)([-1e308, 10, 12.4, 12.6, 17, 1e308])
    assert ones(bits) == [[0, 1, 2], [0, 1, 2], [2, 3, 4], [3, 4, 5], [7, 8, 9], [7, 8, 9]]


def test_a_periodic_scalar_wraps():
    bits = ScalarEncoder(0, 360, size=12, active=3, periodic=True)([0, 359, 360, -1, 750])
    assert ones(bits) == [[0, 1, 2], [0, 1, 11], [0, 1, 2], [0, 1, 11], [1, 2, 3]]


@pytest.mark.parametrize(("size", "active"), [(400, 21), (9, 3), (101, 1)])
@pytest.mark.parametrize("middle", [0, 2**32 * 21, -(10**14)])
def test_neighbouring_buckets_share_all_bits_but_one(size, active, middle):
    bits = RandomScalarEncoder(0.5, size, active)((torch.arange(-2000, 2000).double() + middle) / 2)
    assert (bits.sum(1) == active).all()
    assert ((bits[1:] & bits[:-1]).sum(1) == active - 1).all()


def test_distant_buckets_and_other_seeds_overlap_by_chance():
    values = torch.arange(5000)
    bits, other = RandomScalarEncoder(1)(values), RandomScalarEncoder(1, seed=1)(values)
    for overlaps in ((bits[50:] & bits[:-50]).sum(1), (bits & other).sum(1)):
        assert overlaps.float().mean() == pytest.approx(21 * 21 / 400, abs=0.1)
        assert overlaps.max() < 10


def test_a_bucket_is_one_resolution_wide():
    bits = RandomScalarEncoder(2)([3.999, 4, 5.999, 1e308, -1e308])
    assert not bits[0].equal(bits[1]) and bits[1].equal(bits[2])
    assert (bits.sum(1) == 21).all()


def test_categories_have_bits_of_their_own():
    assert ones(CategoryEncoder(["cat", "dog"], active=2)(["dog", None, "cat"])) == [[2, 3], [], [0, 1]]
    assert ones(CategoryEncoder([7, -3], active=2)(torch.tensor([-3, 7, -3]))) == [[2, 3], [0, 1], [2, 3]]
    large = [2**60, 2**60 + 1]
    assert ones(CategoryEncoder(large, active=1)(torch.tensor(large))) == [[0], [1]]


def test_dates_in_every_spelling():
    friday_noon = datetime.datetime(2024, 3, 1, 12)
    encoder = DateEncoder(time_of_day=24, day_of_week=7, weekend=2, season=12, active=1)
    elsewhere = friday_noon.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
    spellings = [[friday_noon], [elsewhere], np.array([friday_noon], "datetime64[ns]"), [1_709_294_400]]
    for times in spellings:
        assert ones(encoder(times)) == [[12, 24 + 4, 31, 33 + 1]]
    assert ones(encoder([datetime.date(1969, 12, 28)])) == [[0, 24 + 6, 32, 33 + 11]]  # a Sunday
    assert not encoder([None, np.datetime64("NaT", "s")]).any()


def test_joined_encoders_broadcast():
    value, time = ScalarEncoder(0, 1, 30), DateEncoder()
    values, seconds = torch.rand(3, 5), torch.arange(5) * 3600
    joined = JoinedEncoder(value, time)
    assert joined.size == 84
    assert joined(values, seconds).equal(torch.cat([value(values), time(seconds).expand(3, 5, 54)], 2))


NUMERIC = [
    ScalarEncoder(-3.3, 7e5),
    ScalarEncoder(0.1, 0.8, periodic=True),
    RandomScalarEncoder(0.3, seed=5),
    DateEncoder(54, 49, 42, 100),
]


@pytest.mark.parametrize("encoder", [*NUMERIC, CategoryEncoder(3)], ids=lambda encoder: type(encoder).__name__)
def test_unknown_values_set_no_bit_and_any_shape_works(encoder, device):
    assert not encoder(torch.tensor([math.nan, math.inf, -math.inf], device=device)).any()
    for shape in [(), (0,), (2, 3)]:
        bits = encoder(torch.ones(shape, device=device))
        assert (bits.shape, bits.dtype, bits.device) == ((*shape, encoder.size), torch.bool, device)


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", NUMERIC, ids=lambda encoder: type(encoder).__name__)
def test_the_gpu_gives_the_same_bits(encoder, device):
    steps = torch.arange(-5000, 5000).double()
    values = torch.cat([steps * 0.3, steps * 0.1, steps * DAY / 54, steps * DAY, torch.randn(5000).double() * 1e9])
    assert encoder(values.to(device)).cpu().equal(encoder(values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ScalarEncoder(1, 1), "low must be below high"),
        (lambda: ScalarEncoder(0, 1, size=21), "more than active"),
        (lambda: RandomScalarEncoder(0), "resolution"),
        (lambda: RandomScalarEncoder(1, size=40), "3 x active"),
        (lambda: RandomScalarEncoder(1)(["1.5"]), "real numbers"),
        (lambda: CategoryEncoder(["a", "a"]), "distinct"),
        (lambda: CategoryEncoder(["a"])(["b"]), "'b' is not among"),
        (lambda: CategoryEncoder(2)(torch.tensor([2])), "2 is not among"),
        (lambda: DateEncoder(0), "at least one part"),
        (lambda: DateEncoder()([1.7e12]), "not milli"),
        (lambda: DateEncoder()(torch.tensor([1.7e9])), "int64 or float64"),
        (lambda: DateEncoder()(np.float32([1.7e9])), "int64 or float64"),
        (lambda: DateEncoder()(["2024-01-01"]), "not str"),
        (lambda: JoinedEncoder(DateEncoder())([1], [2]), "one input for each"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
