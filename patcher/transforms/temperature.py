"""From 1.15, TRL fixes the scoring temperature when the trainer is built. So the trainer notes it for us."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._identify import Mismatch
from patcher.transforms._registry import method_transform
from patcher.transforms._syntax import body_of, statements, with_body

FIXED_TEMPERATURE = "self._patcher_temperature"

_TEMPERATURE = m.Arg(m.Attribute(m.Name("self"), m.Name("temperature")), keyword=m.Name("temperature"))
_FUSING = m.Call(m.Name("add_fused_lm_head"), [m.ZeroOrMore(), _TEMPERATURE, m.ZeroOrMore()])


@method_transform("__init__", versions=">=1.15")
def note_temperature(method: cst.FunctionDef) -> cst.FunctionDef:
    if not m.findall(method, _FUSING):
        raise Mismatch("it does not give its temperature to add_fused_lm_head")
    return with_body(method, [*body_of(method), *statements(f"{FIXED_TEMPERATURE} = self.temperature\n")])
