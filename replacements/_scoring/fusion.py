"""Decides whether a plan's calls run compiled layers, and keeps those of one trainer."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

import torch

from patcher import _flags
from replacements._distributed.agreement import agreed, on_every_rank
from replacements._distributed.sharding import whole_shape
from replacements._fusion.layers import FusedLayers, Fuser
from replacements._model import checkpoints
from replacements._model.compiling import Compilation, require_compiler_for
from replacements._model.modules import Modules
from replacements._model.patch import ModelPatch
from replacements._model.precision import autocast_on
from replacements._model.structure import exact_version
from replacements._model.traits import is_compiled
from replacements._probes.capabilities import mlps_of
from replacements._probes.harness import probe_tokens, probing
from replacements._scoring import inputs
from replacements._scoring.model_call import call_model
from replacements._scoring.plan import Plan
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Call, Row
from replacements._step_aside import StepAside, require, step_aside_if

# A run has a few states, such as adapters on and off. More are a setting that follows a schedule.
_MOST_SURVEYS = 12


@dataclass
class Fusion:
    _found: dict[Hashable, FusedLayers | str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Fusion, ()

    def forget(self) -> None:
        """What was found holds the model's modules."""
        self._found.clear()

    def applied_to(self, request: Request, plan: Plan, compilation: Compilation) -> Plan:
        """Raises StepAside if all layers have to run as they are."""
        inspected, device = request.inspected, request.batch.input_ids.device
        settings = plan.route, request.with_router_loss, autocast_on(device.type)
        key = inspected.findings, exact_version(inspected.modules), settings
        if not on_every_rank(inspected.engine, key in self._found):
            has_room = len(self._found) < _MOST_SURVEYS
            require(on_every_rank(inspected.engine, has_room), "what the layers compute keeps changing")
            try:
                self._found[key] = agreed(inspected.engine, lambda: _survey(request, plan, compilation))
            except StepAside as reason:
                self._found[key] = str(reason)
        if isinstance(found := self._found[key], str):
            raise StepAside(found)
        return plan._replace(fused=found)


def _survey(request: Request, plan: Plan, compilation: Compilation) -> FusedLayers:
    inspected, device, route = request.inspected, request.batch.input_ids.device, plan.route
    modules, tokens = inspected.modules, _size_of_no_weight(inspected.modules)
    ids = torch.tensor([probe_tokens(inspected.model, tokens)], device=device)
    batch, row = Batch(ids, torch.ones_like(ids), 1, 1), Row(0, tuple(ids[0].tolist()), tokens, ())
    made_up = Request(inspected, batch, request.pictures, with_router_loss=request.with_router_loss)
    on_tree = route is not None and route.on_tree

    def call(patch: ModelPatch) -> None:
        if route is not None and on_tree:
            given = inputs.packed(made_up, Call([row], False), route, {}, share=False)
        else:
            given = inputs.padded(made_up, [0], keep_padding=True, may_avoid_cudnn=False)
            given.tensors.update(dict.fromkeys(inspected.noise.token_types, torch.zeros_like(ids)))
        with probing(inspected.model, device, "a made-up row", keep_mode=True, keep_adapters=True):
            call_model(made_up, given._replace(patch=given.patch + patch), through_engine=False)

    # Only over the tree is attention ours to call. Elsewhere a layer's code depends on the batch's shape.
    layers = checkpoints.unwrapped_layers(inspected.model) if on_tree else []
    mixers = [modules.all[at] for at in route.mixers] if route else []
    return Fuser(inspected, compilation, device, tokens).fuse(call, layers, mlps_of(inspected, device), mixers)


def require_possible(request: Request, plan: Plan) -> None:
    """Whatever the run's length."""
    inspected = request.inspected
    require_compiler_for(request.batch.input_ids.device)
    require(not _flags.current().batch_invariant, "a row's bits must not depend on whether layers are compiled yet")
    step_aside_if(plan.why_not_regrouped if plan.keep_padding else None)
    inspected.chunked_head()
    checkpoints.require_known(inspected.modules)
    require(not checkpoints.has_policy(inspected.modules), "the checkpoints' context_fn has to see every operator")
    require(
        not inspected.findings.once("compiled", lambda: is_compiled(inspected.modules)), "they are compiled already"
    )


def _size_of_no_weight(modules: Modules) -> int:
    """A number of tokens that divides no size of the model's, so that a tensor's shape tells where its tokens are."""
    sizes = {size for each in modules.all[0].parameters() for size in whole_shape(each)}
    sizes |= {each for each in vars(modules.text_config).values() if isinstance(each, int) and each > 0}
    primes = (number for number in count(23) if all(number % it for it in range(2, math.isqrt(number) + 1)))
    return next(prime for prime in primes if all(size % prime for size in sizes))
