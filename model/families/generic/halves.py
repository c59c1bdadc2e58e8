"""A Transformers model cut in two, since a step runs its layers and its output head apart."""

from contextvars import copy_context
from functools import partial
from typing import Any

from torch import Tensor, nn

from model.families.generic.attention import IMPLEMENTATION, Step, attend, current_step
from model.families.generic.norms import fuse_norms
from model.families.generic.skeleton import find_name


class Halves:
    """Takes over `model`, whose decoder is then only a way in to its head."""

    def __init__(self, model: Any, num_layers: int) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(IMPLEMENTATION, attend)
        model.config._attn_implementation = IMPLEMENTATION
        fuse_norms(model)
        self.embedding = model.get_input_embeddings()
        self._decoder, self._head = model.get_decoder(), model
        # A step needs no mask, and looking for padding would make the host wait.
        self._decoder.warn_if_padding_and_no_attention_mask = lambda *_: None
        model.set_submodule(find_name(model, self._decoder), _PassThrough())
        lists = (own for own in self._decoder.modules() if isinstance(own, nn.ModuleList))
        for index, layer in enumerate(next(own for own in lists if len(own) == num_layers)):
            layer.register_forward_pre_hook(partial(_tap, index), with_kwargs=True)

    def decode(self, step: Step) -> Tensor:
        """The final hidden states, [num_tokens, hidden_size]."""
        places = step.batch.places
        tokens, positions = places.token[None].long(), places.position[None].long()
        context = copy_context()
        context.run(current_step.set, step)
        outputs = context.run(self._decoder, tokens, position_ids=positions, use_cache=False)
        hidden: Tensor = outputs[0][0]
        return hidden

    def find_logits(self, hidden: Tensor) -> Tensor:
        """With whatever bias, scale or cap the model puts on them."""
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits


class _Decoded:
    """A decoder's output that has its final hidden states and nothing else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _PassThrough(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **options: Any) -> _Decoded:
        return _Decoded(inputs_embeds)


def _tap(index: int, layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    if (buffer := current_step.get().batch.taps.get(index)) is not None:
        buffer.copy_((args[0] if args else options["hidden_states"])[0])
