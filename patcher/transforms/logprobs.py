"""The logprob method asks our scorer first, and keeps TRL's body as the fallback."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._identify import Mismatch
from patcher.transforms._registry import RUNTIME, method_transform
from patcher.transforms._syntax import (
    BARE_LOGPROB_METHOD,
    LOGPROB_METHOD,
    body_of,
    code_of,
    parameters_of,
    statements,
    with_body,
    wrap_returns,
)
from patcher.transforms.temperature import FIXED_TEMPERATURE

_BATCH = ("self", "model", "input_ids", "attention_mask", "logits_to_keep")
_REQUIRED = (*_BATCH, "batch_size", "compute_entropy")
_ENTROPY_BONUS = "_entropy_bonus_enabled"


@method_transform(BARE_LOGPROB_METHOD, versions="<0.20")
def score_in_place_of_a_bare_tensor(method: cst.FunctionDef) -> cst.FunctionDef:
    batch_size = "batch_size" if "batch_size" in parameters_of(method, starting_with=_BATCH) else "None"
    call = _call([*_BATCH, batch_size, "False"], temperature="self.temperature", autocast=False, entropy_gradient=False)
    prelude = statements(f"_scores = {call}\nif _scores is not None:\n    return _scores.bare()\n")
    return with_body(method, [*prelude, *wrap_returns(body_of(method), lambda it: f"{_dressed(it, ',')}.bare()")])


# In the GRPOTrainer of 1.14, the logprob method only chooses between `_full_logits_logps` and Liger's path.
@method_transform("_full_logits_logps", LOGPROB_METHOD, versions=">=0.20,<1.15")
def score_in_place_of_full_logits(method: cst.FunctionDef) -> cst.FunctionDef:
    has_bonus = m.findall(method, m.Attribute(m.Name("self"), m.Name(_ENTROPY_BONUS)))
    entropy_gradient = f"self.{_ENTROPY_BONUS}" if has_bonus else False
    return _ask_scorer_first(method, temperature="self.temperature", autocast=False, entropy_gradient=entropy_gradient)


@method_transform(LOGPROB_METHOD, versions=">=1.15")
def score_in_place_of_fused_head(method: cst.FunctionDef) -> cst.FunctionDef:
    return _ask_scorer_first(method, temperature=FIXED_TEMPERATURE, autocast=True, entropy_gradient=True)


def _ask_scorer_first(method: cst.FunctionDef, **keywords: object) -> cst.FunctionDef:
    optional = parameters_of(method, starting_with=_REQUIRED)[len(_REQUIRED) :]
    returned = 3 if "compute_aux_loss" in optional else 2

    def add_mask(value: cst.BaseExpression) -> str:
        if not isinstance(value, cst.Tuple) or len(value.elements) != returned:
            raise Mismatch(f"expected it to return {returned} values")
        return _dressed(value)

    # Every optional argument goes along, so the scorer steps aside for one that it does not know.
    call = _call([*_REQUIRED], **keywords, **{name: name for name in optional})
    prelude = statements(f"_scores = {call}\nif _scores is not None:\n    return _scores\n")
    return with_body(method, [*prelude, *wrap_returns(body_of(method), add_mask)])


def _call(arguments: list[str], **keywords: object) -> str:
    arguments = arguments + [f"{name}={value}" for name, value in keywords.items()]
    lines = "".join(f"    {argument},\n" for argument in arguments)
    return f"{RUNTIME}.score(\n{lines})"


def _dressed(value: cst.BaseExpression, comma: str = "") -> str:
    return f"{RUNTIME}.with_mask(self, ({code_of(value)}{comma}), attention_mask, logits_to_keep)"
