"""The loss takes its completion mask from the scorer. The loss itself stays TRL's."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._identify import Mismatch
from patcher.transforms._registry import RUNTIME, exactly_one, method_transform
from patcher.transforms._syntax import (
    BARE_LOGPROB_METHOD,
    LOGPROB_METHOD,
    body_of,
    code_of,
    names_in,
    parameters_of,
    statements,
    with_body,
)

_SCORING_CALL = m.Call(m.Attribute(m.Name("self"), m.Name(LOGPROB_METHOD) | m.Name(BARE_LOGPROB_METHOD)))
_MASK_KEY = m.SimpleString(m.MatchRegex(r"""['"]completion_mask['"]"""))
_MASK_LOOKUP = m.Subscript(m.Name("inputs"), [m.SubscriptElement(m.Index(_MASK_KEY))])


@method_transform("_compute_loss", "compute_loss", versions=">=0.16", only_if_known=True)
def use_returned_mask(method: cst.FunctionDef) -> cst.FunctionDef:
    parameters_of(method, starting_with=("self", "model", "inputs"))
    body = body_of(method)
    # Only the method's own statements: 0.18 scores the reference too, inside a branch.
    assignments = [(at, assign) for at, line in enumerate(body) if (assign := _assignment(line))]
    at, assign = exactly_one([each for each in assignments if m.matches(each[1].value, _SCORING_CALL)], "scoring call")
    call = cst.ensure_type(assign.value, cst.Call)
    mask = exactly_one([name for line in body[:at] for name in _mask_names(line)], "read of the completion mask")
    before, derived = _split_off_derived(body[:at], mask, needed=names_in(call))

    scores = cst.Assign([cst.AssignTarget(cst.Name("_scores"))], call)
    unpack = statements(
        f"{code_of(assign.targets[0].target)} = _scores\n"
        f"{mask} = {RUNTIME}.returned_mask(self, _scores, {_attention_mask(call)}, {mask})\n"
    )
    return with_body(method, [*before, body[at].with_changes(body=[scores]), *unpack, *derived, *body[at + 1 :]])


def _assignment(line: cst.BaseStatement) -> cst.Assign | None:
    if m.matches(line, m.SimpleStatementLine([m.Assign([m.AssignTarget()])])):
        return cst.ensure_type(cst.ensure_type(line, cst.SimpleStatementLine).body[0], cst.Assign)
    return None


def _mask_names(line: cst.BaseStatement) -> list[str]:
    """The local that this line binds to `inputs["completion_mask"]`, if it does."""
    assign = _assignment(line)
    if assign is None:
        return []
    pairs = zip(_elements(assign.targets[0].target), _elements(assign.value), strict=False)
    return [name.value for name, value in pairs if isinstance(name, cst.Name) and m.matches(value, _MASK_LOOKUP)]


def _elements(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple) else [node]


def _split_off_derived(
    lines: list[cst.BaseStatement], mask: str, needed: set[str]
) -> tuple[list[cst.BaseStatement], list[cst.BaseStatement]]:
    """Parts the lines that the call needs from those that derive a loss mask, which must now follow it."""
    needed = set(needed)
    for line in reversed(lines):
        if (assign := _assignment(line)) and names_in(assign.targets[0]) & needed:
            needed |= names_in(assign.value)
    before, derived, from_mask = [], [], {mask}
    for line in lines:
        assign = _assignment(line)
        if not names_in(line) & from_mask or (assign and names_in(assign.targets[0]) & needed):
            before.append(line)
        elif assign is None:
            raise Mismatch("the completion mask is used before scoring, and not in a plain assignment")
        else:
            derived.append(line)
            from_mask |= names_in(assign.targets[0])
    return before, derived


def _attention_mask(call: cst.Call) -> str:
    by_keyword = [arg for arg in call.args if arg.keyword and arg.keyword.value == "attention_mask"]
    by_position = [arg for arg in call.args[2:3] if not arg.keyword and not arg.star]
    names = [arg.value.value for arg in by_keyword or by_position if isinstance(arg.value, cst.Name)]
    return exactly_one(names, "local passed as the attention mask")
