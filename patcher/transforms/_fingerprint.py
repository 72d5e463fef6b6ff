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
_WITHOUT_MEANING = ("annotation", "returns", "ctx", "kind", "type_comment")

_Definition = ast.FunctionDef | ast.ClassDef
_Definitions = dict[str, _Definition]


def fingerprints(module: ast.Module, trainer: str, helpers: ast.Module | None) -> dict[str, str]:
    """One for the scoring, one for what it uses of `helpers`, and one for each other method that we know about."""
    outer = _definitions(module.body)
    methods = _definitions(outer[trainer].body)
    functions = {name: node for name, node in outer.items() if isinstance(node, ast.FunctionDef)}
    scoring: list[ast.AST] = [methods[name] for name in _SCORING_METHODS if name in methods]
    if "__init__" in methods:
        calls = (node for node in ast.walk(methods["__init__"]) if isinstance(node, ast.Call))
        fusing = [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == _FUSING]
        scoring += [part for call in fusing for part in (call.func, *call.keywords)]
    prints = {SCORING: _digest([*scoring, *_used(scoring, {**functions})])}
    if helpers is not None:
        prints[HELPERS] = _digest(_used(scoring, _definitions(helpers.body)))
    # TRL's losses keep their helpers in methods called get_*.
    loss_helpers = {name: node for name, node in methods.items() if name.startswith("get_")}
    for name in _OTHER_METHODS:
        if name in methods:
            prints[name] = _digest([methods[name], *_used([methods[name]], {**functions, **loss_helpers})])
    return prints


def _definitions(body: Iterable[ast.AST]) -> _Definitions:
    return {node.name: node for node in body if isinstance(node, _Definition)}


def _used(roots: Iterable[ast.AST], definitions: _Definitions) -> list[_Definition]:
    """The definitions that `roots` name, directly or through one another."""
    used: _Definitions = {}
    waiting = list(roots)
    while waiting:
        for node in ast.walk(waiting.pop()):
            name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
            if name in definitions and name not in used:
                used[name] = definitions[name]
                waiting.append(used[name])
    return [used[name] for name in sorted(used)]


def _digest(nodes: Iterable[ast.AST]) -> str:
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
