"""A model, with what is known of it whatever the batch."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from replacements._distributed.engine import Engine
from replacements._model.findings import Findings
from replacements._model.head import FusedHead, head_replaced
from replacements._model.modules import Modules, without_adapters
from replacements._model.own_head import OwnHead, body_tapped
from replacements._model.traits import Traits
from replacements._step_aside import StepAside

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Noise(NamedTuple):
    sources: tuple[int, ...] = ()
    """The modules that draw noise for each token, by their place in `Modules.all`."""
    token_types: tuple[str, ...] = ()
    """Inputs that the model insists on."""
    why_stock_layout: str | None = None


class Inspected(NamedTuple):
    wrapped: nn.Module
    """The object that TRL passed in. Gradients are reduced only if it is the one called."""
    model: nn.Module
    head: FusedHead | OwnHead | str
    """A string says why the model's full logits have to be scored."""
    modules: Modules
    traits: Traits
    engine: Engine
    findings: Findings
    noise: Noise

    @property
    def has_dropout(self) -> bool:
        return bool(self.noise.sources)

    @property
    def attention(self) -> str:
        return str(self.modules.text_config._attn_implementation)

    def chunked_head(self) -> FusedHead | OwnHead:
        if isinstance(self.head, str):
            raise StepAside("needs the feature head")
        return self.head

    def states_given_to(self, run: Callable[[Tensor], tuple[Tensor, ...]]) -> AbstractContextManager[None]:
        """In here the model returns `(run(its last states), router logits or None)`."""
        head = self.chunked_head()
        if isinstance(head, OwnHead):
            return body_tapped(self.model, head.body, run)
        return head_replaced(self.model, head.linear, run)


def takes(model: nn.Module, argument: str) -> bool:
    return argument in _parameters_of(type(without_adapters(model)).forward)


@functools.lru_cache(maxsize=16)
def _parameters_of(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
