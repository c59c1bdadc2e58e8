import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.plan import HEADER_SIZE, SECTIONS, Kind, StepPlan, decode, encode

COUNTS = st.integers(0, 2**31 - 1)


def arrays(dtype):
    """Any bits at all, so that floats which are not finite must survive too."""
    items = st.binary(min_size=dtype.itemsize, max_size=dtype.itemsize)
    return st.lists(items, max_size=5).map(lambda items: np.frombuffer(b"".join(items), dtype))


def contents(plan):
    values = (getattr(plan, name) for name in plan.__struct_fields__)
    return [(v.dtype, v.tobytes()) if isinstance(v, np.ndarray) else v for v in values]


PLANS = st.builds(StepPlan, st.sampled_from(Kind), *[COUNTS] * 4, *map(arrays, SECTIONS))


@settings(derandomize=True, deadline=None)
@given(PLANS, arrays(np.dtype(np.int32)))
def test_a_plan_survives_encoding_whatever_follows_it(plan, padding):
    flat = encode(plan)
    assert flat.dtype == np.int32 and flat[0] == len(flat)
    assert contents(decode(np.concatenate([flat, padding]))) == contents(plan)


def test_an_empty_plan_is_only_a_header():
    flat = encode(StepPlan(Kind.IDLE))
    assert len(flat) == HEADER_SIZE
    assert decode(flat).kind is Kind.IDLE


def test_the_plan_number_wraps_around():
    assert decode(encode(StepPlan(Kind.STEP, number=2**31 + 7))).number == 7
