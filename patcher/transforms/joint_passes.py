"""TRL's old-policy and reference passes go through us. Every rank makes each once, so their rows can be balanced."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._registry import RUNTIME, method_transform
from patcher.transforms._syntax import BARE_LOGPROB_METHOD, LOGPROB_METHOD

_SCORING = m.Call(m.Attribute(m.Name("self"), m.Name(LOGPROB_METHOD) | m.Name(BARE_LOGPROB_METHOD)))


@method_transform("_generate_and_score_completions", versions=">=0.16", optional=True)
def mark_joint_passes(method: cst.FunctionDef) -> cst.FunctionDef:
    def through_us(node: cst.CSTNode, _: object) -> cst.Call:
        call = cst.ensure_type(node, cst.Call)
        first = [cst.Arg(cst.Name("self")), cst.Arg(call.func)]
        return call.with_changes(func=cst.parse_expression(f"{RUNTIME}.joint_pass"), args=[*first, *call.args])

    return cst.ensure_type(m.replace(method, _SCORING, through_us), cst.FunctionDef)
