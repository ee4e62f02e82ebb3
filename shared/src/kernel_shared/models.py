"""The transformers models that the benchmarks time: on the GPU, in bf16, with random weights and no head."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .benchmark import OURS
from .measure import Case
from .timing import EagerLoop

QWEN3_MODULE = "transformers.models.qwen3.modeling_qwen3"
BERT_MODULE = "transformers.models.bert.modeling_bert"


def qwen3(layers: int = 28) -> Any:
    """Qwen3-0.6B."""
    from transformers import Qwen3Config, Qwen3Model

    config = Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )
    with torch.device("cuda"):
        return Qwen3Model(config).bfloat16()


def bert(layers: int = 12) -> Any:
    """BERT-base, without dropout in its attention."""
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=layers, attention_probs_dropout_prob=0.0)
    with torch.device("cuda"):
        return BertModel(config, add_pooling_layer=False).bfloat16()


class Training(NamedTuple):
    """A training step: the forward pass, a loss and the backward pass, with no optimizer."""

    name: str
    build: Callable[..., Any]
    batch: int
    tokens: int
    padded: bool
    """Whether the batch is right-padded, with lengths that run evenly from half to full."""

    def cases(self, adopt: Callable[[Any], object], peer: str) -> list[Case]:
        """The model as `adopt` changes it, and under the name `peer` as it comes, with `sdpa` attention."""
        padding = "right-padded" if self.padded else "no padding"
        label = f"{self.name} training step: B{self.batch}, S{self.tokens}, {padding}, eager loop in ms"
        case = partial(Case, label, timer=EagerLoop(5, "ms"), compare=True)
        # One layer needs the same kernels, and the GPU cannot hold several whole models' activations at once.
        return [
            case(OURS, partial(self._step, adopt), precompile=partial(self._step, adopt, layers=1)),
            case(peer, self._step, precompile=False),
        ]

    def _step(self, adopt: Callable[[Any], object] | None = None, **sizes: int) -> Callable[[], tuple[Tensor, Tensor]]:
        model = self.build(**sizes).train()
        model.set_attn_implementation("sdpa")
        if adopt is not None:
            adopt(model)
        tokens = torch.randint(model.config.vocab_size, (self.batch, self.tokens), device="cuda")
        lengths = torch.linspace(
            self.tokens // 2 if self.padded else self.tokens, self.tokens, self.batch, device="cuda"
        )
        real = torch.arange(self.tokens, device="cuda") < lengths.round()[:, None]
        mask = real.long() if self.padded else None
        # The last layer is a norm, so a loss on the states' size alone would have almost no gradient.
        target = torch.randn(*tokens.shape, model.config.hidden_size, device="cuda")
        parameters = list(model.parameters())

        def step() -> tuple[Tensor, Tensor]:
            for parameter in parameters:
                parameter.grad = None
            states = model(tokens, attention_mask=mask, use_cache=False).last_hidden_state * real[..., None]
            torch.nn.functional.mse_loss(states.float(), target).backward()
            return states.detach(), parameters[0].grad  # The embeddings' gradient has passed through every layer.

        return step
