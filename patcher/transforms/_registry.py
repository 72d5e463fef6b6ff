"""The registry of transforms. They depend on each other, so they apply whole or not at all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import libcst as cst
from packaging.specifiers import SpecifierSet

from patcher.transforms._identify import Identity, Mismatch

RUNTIME = "_replacements"
"""What the rewritten module calls `replacements._trl`."""

_Node = TypeVar("_Node")
_Edit = Callable[[cst.Module, Identity], cst.Module]
_MethodEdit = Callable[[cst.FunctionDef], cst.FunctionDef]


class Transform(NamedTuple):
    name: str
    versions: SpecifierSet
    edit: _Edit


REGISTRY: list[Transform] = []


def transform(versions: str) -> Callable[[_Edit], _Edit]:
    """Registers an edit of the whole module, for the TRL releases that `versions` admits."""

    def register(edit: _Edit) -> _Edit:
        REGISTRY.append(Transform(edit.__name__, SpecifierSet(versions), edit))
        return edit

    return register


def method_transform(
    *names: str, versions: str, only_if_known: bool = False, optional: bool = False
) -> Callable[[_MethodEdit], _MethodEdit]:
    """Registers an edit of one method: the first of `names` that the trainer has.

    With `only_if_known`, a method that no tested release has is left as it is.
    With `optional`, such a method is left as it is if it does not fit, and the method need not exist.
    """

    def register(edit: _MethodEdit) -> _MethodEdit:
        def edit_module(module: cst.Module, identity: Identity) -> cst.Module:
            owner = trainer_class(module, identity)
            members = owner.body.body
            methods = [node for node in members if isinstance(node, cst.FunctionDef)]
            method = next((name for name in names if any(node.name.value == name for node in methods)), names[-1])
            found, is_unknown = [node for node in methods if node.name.value == method], method in identity.unknown
            if (only_if_known and is_unknown) or (optional and not found):
                return module
            original = exactly_one(found, f"method {method}")
            try:
                edited = edit(original)
            except Mismatch:
                if optional and is_unknown:
                    return module
                raise
            block = owner.body.with_changes(body=[edited if node is original else node for node in members])
            body = [owner.with_changes(body=block) if node is owner else node for node in module.body]
            return module.with_changes(body=body)

        REGISTRY.append(Transform(edit.__name__, SpecifierSet(versions), edit_module))
        return edit

    return register


def rewrite(source: str, identity: Identity, applied: list[str] | None = None) -> str:
    """`applied` is given the name of each transform that made an edit."""
    try:
        module = cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise Mismatch(f"libcst cannot parse its trainer ({error.message})") from error
    for name, versions, edit in REGISTRY:
        if identity.like in versions:
            try:
                before, module = module, edit(module, identity)
            except Mismatch as mismatch:
                raise Mismatch(f"its trainer does not fit the transform {name}: {mismatch}") from mismatch
            if applied is not None and module is not before:
                applied.append(name)
    return module.code


def trainer_class(module: cst.Module, identity: Identity) -> cst.ClassDef:
    classes = [node for node in module.body if isinstance(node, cst.ClassDef) and node.name.value == identity.trainer]
    return exactly_one(classes, f"class {identity.trainer}")


def exactly_one(found: Sequence[_Node], what: str) -> _Node:
    if len(found) != 1:
        raise Mismatch(f"expected one {what}, found {len(found)}")
    return found[0]


_Root = TypeVar("_Root", bound=cst.CSTNode)


def replace(root: _Root, old: cst.CSTNode, new: cst.CSTNode) -> _Root:
    return cst.ensure_type(root.deep_replace(old, new), type(root))
