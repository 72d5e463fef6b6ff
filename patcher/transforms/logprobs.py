"""The logprob method asks our scorer first, and keeps TRL's body as the fallback."""

import libcst as cst

from patcher.transforms._registry import RUNTIME, Mismatch, method_transform
from patcher.transforms._syntax import (
    LOGPROB_METHOD,
    body_of,
    code_of,
    parameters_of,
    statements,
    with_body,
    wrap_returns,
)
from patcher.transforms.temperature import FIXED_TEMPERATURE

_REQUIRED = (
    "self",
    "model",
    "input_ids",
    "attention_mask",
    "logits_to_keep",
    "batch_size",
    "compute_entropy",
)


@method_transform(LOGPROB_METHOD, versions=">=0.20,<1.15")
def score_in_place_of_full_logits(method: cst.FunctionDef) -> cst.FunctionDef:
    return _ask_scorer_first(method, temperature="self.temperature", autocast=False, entropy_gradient=False)


@method_transform(LOGPROB_METHOD, versions=">=1.15")
def score_in_place_of_fused_head(method: cst.FunctionDef) -> cst.FunctionDef:
    return _ask_scorer_first(method, temperature=FIXED_TEMPERATURE, autocast=True, entropy_gradient=True)


def _ask_scorer_first(
    method: cst.FunctionDef, *, temperature: str, autocast: bool, entropy_gradient: bool
) -> cst.FunctionDef:
    optional = parameters_of(method, starting_with=_REQUIRED)[len(_REQUIRED) :]
    returned = 3 if "compute_aux_loss" in optional else 2

    def add_mask(value: cst.BaseExpression) -> str:
        if not isinstance(value, cst.Tuple) or len(value.elements) != returned:
            raise Mismatch(f"expected it to return {returned} values")
        return f"{RUNTIME}.with_mask(({code_of(value)}), attention_mask, logits_to_keep)"

    # Every optional argument goes along, so the scorer steps aside for one that it does not know.
    arguments = [
        *_REQUIRED,
        f"temperature={temperature}",
        f"autocast={autocast}",
        f"entropy_gradient={entropy_gradient}",
    ]
    arguments += [f"{name}={name}" for name in optional]
    lines = "".join(f"    {argument},\n" for argument in arguments)
    prelude = statements(f"_scores = {RUNTIME}.score(\n{lines})\nif _scores is not None:\n    return _scores\n")
    return with_body(method, [*prelude, *wrap_returns(body_of(method), add_mask)])
