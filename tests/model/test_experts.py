import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.layers.experts import Experts, SharedExpert
from model.layers.mlp import MlpNames
from model.sharding import Shard
from model.weights import Weights

NAMES = MlpNames("w1", "w3", "w2")


@pytest.mark.parametrize(("size", "ep_size"), [(1, 1), (3, 1), (3, 2), (4, 2), (3, 3)])
def test_the_ranks_parts_add_up_to_the_mixture(tmp_path, monkeypatch, size, ep_size):
    torch.manual_seed(0)
    widths = {f"experts.{i}": 48 for i in range(5)} | {"shared": 80}
    mlps = {
        name: [torch.randn(shape) / 6 for shape in ((width, 32), (width, 32), (32, width))]
        for name, width in widths.items()
    }
    tensors = {f"{n}.{k}.weight": w for n in mlps for k, w in zip(NAMES, mlps[n], strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    hidden, gains = torch.randn(9, 32), torch.rand(9, 2)
    choices = torch.rand(9, 5).topk(2).indices.int()
    choices[4] = -1

    def apply(name, x):
        gate, up, down = mlps[name]
        return down @ (F.silu(gate @ x) * (up @ x))

    expected = torch.stack([apply("shared", x) for x in hidden])
    for token, place in (choices >= 0).nonzero():
        expert = f"experts.{choices[token, place]}"
        expected[token] += gains[token, place] * apply(expert, hidden[token])

    parts = []
    monkeypatch.setattr(Shard, "all_reduce", lambda _, part: parts.append(part))
    for rank in range(size):
        weights = Weights(torch.float32, torch.device("cpu"))
        layer = Experts(
            weights, "experts", Shard(rank, size), hidden_size=32, width=48, num_experts=5,
            ep_size=ep_size, names=NAMES, shared=SharedExpert("shared", 80),
        )  # fmt: skip
        weights.load(Checkpoint(tmp_path), False)
        layer(hidden, choices, gains)

    assert len(parts) == size
    torch.testing.assert_close(sum(parts)[0], expected)


def test_more_teams_than_ranks_is_refused():
    with pytest.raises(ModelError, match="--ep-size 4 is more than the 2 ranks"):
        Shard(0, 2).experts(8, 4)
