"""Digests of the parts of TRL whose meaning we rely on.

Comments, layout, docstrings, annotations, error messages and the names of locals do not count. Nor does the version of
Python.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator

SCORING, HELPERS = "scoring", "helpers"

_SCORING_METHODS = ("_get_per_token_logps", "_get_per_token_logps_and_entropies", "_full_logits_logps")
_OTHER_METHODS: tuple[str, ...] = ("compute_loss", "_compute_loss", "_prepare_inputs", "training_step")
_OTHER_METHODS += ("get_batch_samples",)
_FUSING = "add_fused_lm_head"
_HELPER_MODULE = (".utils", "..trainer.utils", "trl.trainer.utils")
_WITHOUT_MEANING = ("annotation", "returns", "ctx", "kind", "type_comment")

_Bindings = dict[str, list[ast.AST]]
"""For each name, every statement that gives it a value."""


def fingerprints(module: ast.Module, trainer: str, helpers: ast.Module | None) -> dict[str, str]:
    """One for the scoring, one for what it uses of `helpers`, and one for each other method that we know about."""
    (owner,) = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == trainer)
    outer, methods = _bindings(module), _bindings(owner)
    own = {name: nodes for name, nodes in _defined(outer).items() if name != trainer}
    scoring = [*owner.decorator_list, *(node for name in _SCORING_METHODS for node in methods.get(name, []))]
    calls = (node for init in methods.get("__init__", []) for node in ast.walk(init) if isinstance(node, ast.Call))
    fusing = [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == _FUSING]
    scoring += [part for call in fusing for part in (call.func, *call.keywords)]
    scoring += _used(scoring, own)
    prints = {SCORING: digest(scoring)}
    if helpers is not None:
        imported = [ast.Name(name) for name in _named(scoring) if _is_a_helper(name, outer.get(name, []))]
        prints[HELPERS] = digest(_used(imported, _defined(_bindings(helpers))))
    # TRL's losses keep their helpers in methods called get_*.
    loss_helpers = {name: nodes for name, nodes in methods.items() if name.startswith("get_")}
    for name in _OTHER_METHODS:
        if name in methods:
            prints[name] = digest([*methods[name], *_used(methods[name], own | loss_helpers)])
    return prints


def _bindings(scope: ast.Module | ast.ClassDef) -> _Bindings:
    bindings: _Bindings = {}
    for name, node in (pair for statement in scope.body for pair in _bound_by(statement)):
        bindings.setdefault(name, []).append(node)
    return bindings


def _bound_by(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name, node
    elif isinstance(node, ast.ImportFrom):
        yield from ((each.asname or each.name, ast.ImportFrom(node.module, [each], node.level)) for each in node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        yield from ((name, node) for name in _bound_names(node))
    else:
        yield from (pair for child in ast.iter_child_nodes(node) for pair in _bound_by(child))


def _defined(bindings: _Bindings) -> _Bindings:
    """Without the names that are only imported, since TRL often moves things between modules."""
    return {name: nodes for name, nodes in bindings.items() if not all(isinstance(n, ast.ImportFrom) for n in nodes)}


def _is_a_helper(name: str, nodes: list[ast.AST]) -> bool:
    spellings = {f"from {module} import {name}" for module in _HELPER_MODULE}
    return bool(nodes) and all(isinstance(node, ast.ImportFrom) and ast.unparse(node) in spellings for node in nodes)


def _named(roots: Iterable[ast.AST]) -> set[str]:
    nodes = [node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name | ast.Attribute)]
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}


def _used(roots: Iterable[ast.AST], bindings: _Bindings) -> list[ast.AST]:
    """What gives a value to the names in `roots`, to the names in that, and so on."""
    used: set[str] = set()
    while new := (_named(roots) & bindings.keys()) - used:
        used |= new
        roots = [node for name in new for node in bindings[name]]
    return [node for name in sorted(used) for node in bindings[name]]


def digest(nodes: Iterable[ast.AST]) -> str:
    return hashlib.sha256(" ".join(word for node in nodes for word in _words(node, {})).encode()).hexdigest()[:12]


def _words(node: object, numbers: dict[str, int]) -> Iterator[str]:
    """`numbers` stands in for the names of the locals."""
    if isinstance(node, list):
        yield from ("[", *(word for each in node if not _is_text(each) for word in _words(each, numbers)), "]")
    elif isinstance(node, ast.Constant):
        yield ascii(node.value)
    elif isinstance(node, ast.Raise):
        yield "Raise"
    elif isinstance(node, ast.AnnAssign) and node.value is not None:
        yield from _words(ast.Assign([node.target], node.value), numbers)
    elif isinstance(node, ast.AST):
        if isinstance(node, ast.FunctionDef) and not numbers:
            numbers = _numbered_locals(node)
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field in _WITHOUT_MEANING or value is None or value == []:
                continue
            names_a_variable = isinstance(node, ast.Name | ast.arg | ast.FunctionDef) and isinstance(value, str)
            yield from (field, *_words(numbers.get(value, value) if names_a_variable else value, numbers))
        yield ")"
    else:
        yield ascii(node)


def _numbered_locals(function: ast.FunctionDef) -> dict[str, int]:
    """In the order in which they are bound. Parameters keep their names, which callers use."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    bound = (name for statement in function.body for name in _bound_names(statement) if name not in parameters)
    return {name: number for number, name in enumerate(dict.fromkeys(bound))}


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.arg | ast.FunctionDef):
        yield node.arg if isinstance(node, ast.arg) else node.name
    for child in ast.iter_child_nodes(node):
        yield from _bound_names(child)


def _is_text(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
