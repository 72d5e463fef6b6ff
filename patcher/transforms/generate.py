"""TRL reaches the model's `generate` through us, so that the calls beneath transformers' loop can do less work."""

import libcst as cst
from libcst import matchers as m

from patcher.transforms._identify import Identity
from patcher.transforms._registry import RUNTIME, trainer_class, transform

_MODEL = m.Name("unwrapped_model")
_GENERATE = m.Call(m.Attribute(_MODEL, m.Name("generate")))


@transform(versions=">=0.16")
def generate_with_less_work(module: cst.Module, identity: Identity) -> cst.Module:
    """Nothing else depends on this edit, so a trainer without such a call is left as it is."""

    def through_us(node: cst.CSTNode, _: object) -> cst.Call:
        call = cst.ensure_type(node, cst.Call)
        first = [cst.Arg(cst.Name("self")), cst.Arg(cst.ensure_type(call.func, cst.Attribute).value)]
        return call.with_changes(func=cst.parse_expression(f"{RUNTIME}.generate"), args=[*first, *call.args])

    trainer = trainer_class(module, identity)
    if not m.findall(trainer, _GENERATE):
        return module
    edited = cst.ensure_type(m.replace(trainer, _GENERATE, through_us), cst.ClassDef)
    return module.with_changes(body=[edited if node is trainer else node for node in module.body])
