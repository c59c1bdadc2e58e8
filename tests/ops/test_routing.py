import pytest
import torch

from ops.routing import Routing, choose_experts
from tests.ops.scene import assert_twins_agree, run_twins

ROUTERS = {
    "deepseek": (256, Routing(8, True, True, 2.5, 8, 4)),
    "uneven groups": (15, Routing(3, False, True, 1.5, 3, 2)),
    "mixtral": (8, Routing(2)),
    "not normalized": (60, Routing(5, normalizes=False)),
}


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("hidden_size", [48, 1024])
def test_the_kernel_makes_the_same_choices(randn, half, router, hidden_size):
    num_experts, routing = ROUTERS[router]
    hidden = randn(4, hidden_size, dtype=half)
    hidden[0] = 0  # every score ties
    weight = randn(num_experts, hidden_size, dtype=half) / hidden_size**0.5
    bias = randn(num_experts) - 1 if routing.is_sigmoid else None
    assert_twins_agree(choose_experts, hidden, weight, bias, routing, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", ["uneven groups", "not normalized"])
def test_a_token_with_nan_gets_real_experts_and_stays_nan(randn, router):
    num_experts, routing = ROUTERS[router]
    hidden = randn(1, 16) * torch.nan
    for (choices, gains), _ in run_twins(
        choose_experts, hidden, randn(num_experts, 16), None, routing
    ):
        assert len({*choices[0].tolist()} & {*range(num_experts)}) == routing.top_k
        assert gains.isnan().all()
