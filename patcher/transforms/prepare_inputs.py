"""`_prepare_inputs` serves its buffered micro-batches through us, so that a group's rows run together."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._registry import RUNTIME, exactly_one, method_transform, replace
from patcher.transforms._syntax import code_of

_BUFFER = m.Attribute(m.Name("self"), m.Name("_buffered_inputs"))
_READ = m.Assign(value=m.Subscript(_BUFFER, [m.SubscriptElement(m.Index())]))


@method_transform("_prepare_inputs", versions=">=0.17")
def regroup_micro_batches(method: cst.FunctionDef) -> cst.FunctionDef:
    assign = cst.ensure_type(exactly_one(m.findall(method, _READ), "read of a buffered micro-batch"), cst.Assign)
    read = cst.ensure_type(assign.value, cst.Subscript)
    call = f"{RUNTIME}.micro_batch(self, {code_of(read.value)}, {code_of(read.slice[0].slice)})"
    return replace(method, read, cst.parse_expression(call))
