"""What we need of transformers' loop: that it is the one which runs, its settings, and which rows have ended."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from replacements._model.modules import without_adapters
from replacements._model.origin import package_of, users_part
from replacements._model.swap import swapped
from replacements._step_aside import StepAside, require

_LOOP = ("generate", "_sample", "_prefill", "_get_stopping_criteria")
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_FOR_STOP_STRINGS = "tokenizer"
_BEYOND_THE_TOKENS = ("return_dict_in_generate", "output_attentions", "output_hidden_states", "prefill_chunk_size")


def require_transformers_loop(model: Any, methods: tuple[str, ...] = _LOOP) -> None:
    """Raises StepAside if any other code than the libraries' is in charge of generating."""
    for owner in dict.fromkeys([model, without_adapters(model)]):
        for name in methods:
            method = getattr(owner, name, None)
            require(method is None or is_the_libraries(method), f"the model's {name} was replaced")


def require_known_bound_arguments(model: Any) -> None:
    """Users bind arguments to `generate` with a partial, since TRL passes none but its config."""
    for name in _bound_arguments(model):
        is_known = name in (_FOR_STOP_STRINGS, *_CALLBACKS) or name in vars(model.generation_config)
        require(is_known, f"the model's generate is bound to {name}")


def with_bound_settings(model: Any, config: Any) -> Any:
    """They win over the config, as in `generate`."""
    if settings := {name: value for name, value in _bound_arguments(model).items() if name in vars(config)}:
        config = copy.copy(config)
        vars(config).update(settings)
    return config


def without_bound_arguments(model: Any) -> AbstractContextManager[None]:
    """For a probe, whose rows must end where it says."""
    return swapped("generate", [(owner, _unbound(owner.generate)[0]) for owner in _with_partials(model)])


def _bound_arguments(model: Any) -> dict[str, Any]:
    return {name: value for owner in _with_partials(model) for name, value in _unbound(owner.generate)[1].items()}


def _with_partials(model: Any) -> list[Any]:
    owners = dict.fromkeys([without_adapters(model), model])
    return [owner for owner in owners if isinstance(vars(owner).get("generate"), functools.partial)]


def _unbound(method: Any) -> tuple[Any, dict[str, Any]]:
    """The method without its keywords, and those."""
    if not isinstance(method, functools.partial):
        return method, {}
    inner, keywords = _unbound(method.func)
    return functools.partial(inner, *method.args), keywords | method.keywords


def is_the_libraries(method: Any) -> bool:
    """`verify` and the benchmarks put a replay of their own in place of `generate`."""
    return users_part(method) is None and package_of(method) != "patcher"


def require_no_code_between_tokens(model: Any, arguments: dict[str, Any]) -> None:
    """A user's might change a setting of the model, such as an adapter's scale, which a trace has baked in."""
    require_transformers_loop(model, ("_get_logits_processor",))
    given = _bound_arguments(model) | arguments
    for name in _CALLBACKS:
        require(not given.get(name), f"generate is given {name}, which may change the model between tokens")


def require_plain(config: Any) -> None:
    """Raises StepAside unless each call of the model gives each row one token, over transformers' default cache."""
    mode = config.get_generation_mode().value
    require(mode in ("sample", "greedy_search"), f"generate uses {mode.replace('_', ' ')}")
    require(config.use_cache is not False, "use_cache is off")
    require(config.cache_implementation in (None, "dynamic"), f"the cache is {config.cache_implementation}")
    require(config.guidance_scale in (None, 1), "guidance_scale calls the model a second time")
    for name in _BEYOND_THE_TOKENS:
        if getattr(config, name, None):
            raise StepAside(f"{name} is set")


def watched(
    model: nn.Module, begin: Callable[[Any, int, bool], None], after_token: Callable[[Tensor, Tensor], None]
) -> AbstractContextManager[None]:
    """`begin` gets the final settings, the greatest length, and whether finished rows are padded from then on.

    `after_token` gets the sequences so far, and the verdict of all the stopping criteria on each.
    """
    stock: Any = model._get_stopping_criteria

    def criteria(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        own = stock(generation_config, *args, **kwargs)
        begin(generation_config, own.max_length or 0, any(hasattr(each, "eos_token_id") for each in own))
        result = _reporting_list()(own)
        result.report = after_token
        return result

    return swapped("_get_stopping_criteria", [(model, criteria)])


@functools.cache
def _reporting_list() -> Any:
    from transformers import StoppingCriteriaList

    class Reporting(StoppingCriteriaList):  # type: ignore[misc]
        def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            done: Tensor = super().__call__(input_ids, *args, **kwargs)
            self.report(input_ids, done)
            return done

    return Reporting
