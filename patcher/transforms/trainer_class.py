"""The module imports our run time, which then gets to see the finished class."""

import libcst as cst

from patcher.transforms._registry import RUNTIME, trainer_class, transform


@transform(versions=">=0.17")
def register_trainer(module: cst.Module) -> cst.Module:
    trainer = trainer_class(module)
    at = module.body.index(trainer)
    load = cst.parse_statement(f"from replacements import _trl as {RUNTIME}")
    decorator = cst.Decorator(cst.parse_expression(f"{RUNTIME}.register"))
    registered = trainer.with_changes(decorators=[decorator, *trainer.decorators])
    return module.with_changes(body=[*module.body[:at], load, registered, *module.body[at + 1 :]])
