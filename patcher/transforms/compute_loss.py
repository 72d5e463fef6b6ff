"""`compute_loss` tells the scorer which loss it serves, and honours `return_outputs`."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._registry import RUNTIME, exactly_one, method_transform
from patcher.transforms._syntax import body_of, code_of, parameters_of, with_body, wrap_returns

_REFUSAL = m.If(m.Name("return_outputs"), m.IndentedBlock([m.SimpleStatementLine([m.Raise()])]), orelse=None)


@method_transform("compute_loss", versions=">=0.16", optional=True)
def return_outputs(method: cst.FunctionDef) -> cst.FunctionDef:
    parameters_of(method, starting_with=("self", "model", "inputs", "return_outputs"))
    body = body_of(method)
    refusal = exactly_one([line for line in body if m.matches(line, _REFUSAL)], "refusal of return_outputs")
    rest = [line for line in body if line is not refusal]
    scope = cst.parse_statement(f"with {RUNTIME}.loss_call(self, inputs, return_outputs) as (inputs, _result): pass")
    block = cst.IndentedBlock(wrap_returns(rest, lambda loss: f"_result({code_of(loss)})"))
    return with_body(method, [scope.with_changes(body=block)])
