"""Holds a model's results in one of our layouts against those of a plain batch, to the model's own rounding.

In half precision a deep model magnifies rounding until it is as large as a wrong position. So each layer starts from
the plain batch's values, and only the error that it adds itself is counted.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from replacements._probes.tolerance import TIMES_OWN_NOISE, TOLERANCE, WORST_OVER_TYPICAL, relative_errors, worst_run
from replacements._probes.trial import Outputs, Trial

SPAN = 4
"""Errors are judged over runs of this many tokens."""


class Gap(NamedTuple):
    values: float
    gradients: float


# Some gradients are zero but for rounding, such as that of a key's bias.
_SMALLEST_GRADIENT = 1e-2


def upstream_at(places: Tensor) -> Callable[[Tensor], Tensor]:
    """An uneven gradient for the plain batch's tokens. `places` says where each of them is in this call."""

    def upstream(states: Tensor) -> Tensor:
        uneven = torch.arange(len(places) * states.size(1)).to(states).view(len(places), -1).sin()
        return torch.zeros_like(states).index_add(0, places.to(states.device), uneven / states.size(1))

    return upstream


def forced_at(plain: Trial, origins: Tensor) -> Outputs:
    """`origins` says which of the plain batch's tokens each of this call's is."""
    return {key: output[origins.to(output.device)] for key, output in plain.outputs.items()}


def nudged(plain: Trial) -> Outputs:
    """The plain batch's outputs, moved as far as another order of the sums might have."""

    def nudge(output: Tensor) -> Tensor:
        uneven = torch.arange(output.numel(), device=output.device).view(output.shape).float().sin()
        return output * (1 + torch.finfo(plain.precision).eps / 2 * uneven)

    return {key: nudge(output) for key, output in plain.outputs.items()}


def gap(actual: Trial, plain: Trial, places: Tensor) -> Gap:
    """`places` may cover only the plain batch's first rows."""
    shared = [key for key in plain.outputs if key in actual.outputs]
    pairs = [(actual.outputs[key].flatten(1), plain.outputs[key].flatten(1)[: len(places)]) for key in shared]
    errors = [relative_errors(ours[places.to(ours.device)], theirs).cpu() for ours, theirs in pairs]
    values = _summary(worst_run(torch.stack(errors), SPAN), torch.stack(errors), plain.precision)

    gradients = [0.0]
    ours, theirs = actual.embedding_gradient, plain.embedding_gradient
    if ours is not None and theirs is not None and theirs.isfinite().all():
        expected = torch.zeros_like(ours).index_add(0, places.to(ours.device), theirs)
        by_token = relative_errors(ours, expected, _SMALLEST_GRADIENT).cpu()
        # Padding must get none at all, which is exact in any precision.
        leaks = by_token.index_fill(0, places, 0).max() > TOLERANCE[torch.float32].gradient
        gradients.append(torch.inf if leaks else _summary(worst_run(by_token[places], SPAN), by_token, plain.precision))
    ours, theirs = actual.parameter_gradients, plain.parameter_gradients
    if ours is not None and theirs is not None and theirs.isfinite().all():
        by_parameter = relative_errors(ours, theirs, _SMALLEST_GRADIENT).cpu()
        gradients.append(_summary(by_parameter.quantile(0.9, interpolation="lower"), by_parameter, plain.precision))
    return Gap(values, max(gradients))


def allowed(precision: torch.dtype, own_noise: Gap | None = None) -> Gap:
    noise = [each * TIMES_OWN_NOISE if each < torch.inf else 0 for each in own_noise or Gap(0, 0)]
    return Gap(*map(max, (TOLERANCE[precision].layer, TOLERANCE[precision].gradient), noise))


def _summary(typical: Tensor, errors: Tensor, precision: torch.dtype) -> float:
    """In float32 the worst token may round worse than the rest, but may not be wrong."""
    worst = errors.max().item()
    if worst >= 1e30:
        return torch.inf
    return max(typical.item(), worst / WORST_OVER_TYPICAL if precision == torch.float32 else 0)
