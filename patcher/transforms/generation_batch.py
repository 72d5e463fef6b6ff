"""TRL 0.16 generates one micro-batch at a time. These edits let `PATCHER_GENERATION_STEPS` give it a larger batch."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._registry import RUNTIME, exactly_one, method_transform, replace
from patcher.transforms._syntax import BARE_LOGPROB_METHOD, body_of, code_of, parameters_of, statements, with_body

_ITERATIONS = m.Comparison(m.Attribute(m.Name("self"), m.Name("num_iterations")))
_OLD_OR_NEW = m.IfExp(test=_ITERATIONS, body=m.Subscript(m.Name("inputs")))


@method_transform("_prepare_inputs", versions="<0.17")
def serve_a_generation_batch(method: cst.FunctionDef) -> cst.FunctionDef:
    parameters_of(method, starting_with=("self", "inputs"))
    return _ask_first(method, "served_ahead(self, inputs)")


@method_transform(BARE_LOGPROB_METHOD, versions="<0.17")
def score_a_generation_batch_in_parts(method: cst.FunctionDef) -> cst.FunctionDef:
    return _ask_first(method, "scored_in_parts(self, model, input_ids, attention_mask, logits_to_keep)")


@method_transform("compute_loss", versions="<0.17")
def use_kept_old_logprobs(method: cst.FunctionDef) -> cst.FunctionDef:
    found = exactly_one(m.findall(method, _OLD_OR_NEW), "choice of the old log-probabilities")
    test = cst.ensure_type(found, cst.IfExp).test
    return replace(method, test, cst.parse_expression(f"{code_of(test)} or {RUNTIME}.keeps_old_logprobs(inputs)"))


def _ask_first(method: cst.FunctionDef, call: str) -> cst.FunctionDef:
    prelude = statements(f"_ours = {RUNTIME}.{call}\nif _ours is not None:\n    return _ours\n")
    return with_body(method, [*prelude, *body_of(method)])
