"""The registry of transforms. They depend on each other, so they apply whole or not at all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst import matchers as m
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

TRAINER = "GRPOTrainer"
RUNTIME = "_replacements"
"""What the rewritten module calls `replacements._trl`."""

SUPPORTED = (SpecifierSet("==0.24.0"), SpecifierSet("==1.20.0"))

_Node = TypeVar("_Node")
_Edit = Callable[[cst.Module], cst.Module]
_MethodEdit = Callable[[cst.FunctionDef], cst.FunctionDef]


class Mismatch(Exception):
    """TRL's source is not what a transform expects."""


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


def method_transform(method: str, versions: str) -> Callable[[_MethodEdit], _MethodEdit]:
    """Registers an edit of one of the trainer's methods."""

    def register(edit: _MethodEdit) -> _MethodEdit:
        def edit_module(module: cst.Module) -> cst.Module:
            members = trainer_class(module).body.body
            found = [node for node in members if m.matches(node, m.FunctionDef(name=m.Name(method)))]
            original = cst.ensure_type(exactly_one(found, f"method {method}"), cst.FunctionDef)
            return replace(module, original, edit(original))

        REGISTRY.append(Transform(edit.__name__, SpecifierSet(versions), edit_module))
        return edit

    return register


def apply_all(source: str, trl_version: str) -> str:
    """The rewritten source. Raises Mismatch, with the reason, if it is to be left as it is."""
    release = _release(trl_version)
    try:
        module = cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise Mismatch(f"libcst cannot parse its trainer ({error.message})") from error
    for name, versions, edit in REGISTRY:
        if release in versions:
            try:
                module = edit(module)
            except Mismatch as mismatch:
                raise Mismatch(f"its trainer does not fit the transform {name}: {mismatch}") from mismatch
    return module.code


def _release(trl_version: str) -> Version:
    try:
        version = Version(trl_version)
    except InvalidVersion:
        raise Mismatch(f"{trl_version!r} is not a version number") from None
    if not any(version in supported for supported in SUPPORTED):
        releases = " and ".join(str(supported).lstrip("=") for supported in SUPPORTED)
        raise Mismatch(f"the supported releases are {releases}")
    return version


def trainer_class(module: cst.Module) -> cst.ClassDef:
    classes = [node for node in module.body if isinstance(node, cst.ClassDef) and node.name.value == TRAINER]
    return exactly_one(classes, f"class {TRAINER}")


def exactly_one(found: Sequence[_Node], what: str) -> _Node:
    if len(found) != 1:
        raise Mismatch(f"expected one {what}, found {len(found)}")
    return found[0]


_Root = TypeVar("_Root", bound=cst.CSTNode)


def replace(root: _Root, old: cst.CSTNode, new: cst.CSTNode) -> _Root:
    return cst.ensure_type(root.deep_replace(old, new), type(root))
