"""Runs a back end beside the torch one, on the user's own device, before it is trusted."""

import itertools

import torch
from torch import Tensor

from replacements._ops.backends.base import FLOAT_DTYPES, Activation, Backend, Rows, Tile
from replacements._ops.backends.reference import TorchBackend

_ROWS = 5
_VOCABULARIES = (101, 2048, 16392)  # One for each size of CUDA block.
_SCORES = ("log-probabilities", "entropies", "peaks", "masses")


def disagreement(backend: Backend, device: torch.device) -> str | None:
    """What `backend` gets wrong, or None."""
    dtypes = dict.fromkeys(backend.tile_dtype(dtype, device) for dtype in FLOAT_DTYPES)
    activations = (Activation.of(1.0, None, 0.7), Activation.of(0.5, 3.0, 1.3))
    reference = TorchBackend()
    for dtype, activation in itertools.product(dtypes, activations):
        both = [_exercise_tiles(each, device, dtype, activation, backend.max_columns) for each in (backend, reference)]
        if name := _first_difference(*both):
            return f"its {name} differ from torch's in {dtype}"
    for dtype, vocabulary in itertools.product(FLOAT_DTYPES, _VOCABULARIES):
        actual, expected = (_exercise_rows(each, device, dtype, vocabulary) for each in (backend, reference))
        if name := _first_difference(actual, expected):
            return f"its {name} of whole rows differ from torch's in {dtype}"
        if not all(torch.equal(actual[name][0], actual[name][1]) for name in _SCORES):
            return f"its scores of a row depend on where the row lies, in {dtype}"
    return None


def _first_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, wanted in expected.items():
        precision = torch.finfo(wanted.dtype)
        tolerance = max(2 * precision.eps, 1e-4)
        floor = max(1e-5 * wanted.abs().max().item(), precision.smallest_normal * precision.eps)
        if not torch.allclose(actual[name].float(), wanted.float(), rtol=tolerance, atol=floor):
            return name
    return None


def _exercise_tiles(
    backend: Backend, device: torch.device, dtype: torch.dtype, activation: Activation, max_columns: int
) -> dict[str, Tensor]:
    """Takes one set of rows through a narrow, a full and a misaligned tile."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    widths = (7, max_columns, 1061)
    targets = torch.tensor([0, 6, 7, max_columns + 6, sum(widths) - 1], device=device)
    sums = normal(_ROWS, 4).zero_()
    sums[:, 0] = torch.finfo(torch.float32).min
    gradients, direction = normal(_ROWS, 5), normal(_ROWS, 70)
    gradients[:, 0] = 1.0 if activation.capped else 12.0
    results = {}
    for first_column, width in zip(itertools.accumulate(widths, initial=0), widths, strict=False):
        products = (3 * normal(_ROWS, width)).to(dtype)
        bias = normal(width) if activation.capped else None
        folded, derived = (Tile(products.clone(), bias, targets, first_column, activation) for _ in range(2))
        backend.fold(folded, sums, direction, gain=16.0)
        backend.differentiate(derived, gradients)
        results[f"weights for {width} columns"] = folded.products
        results[f"gradients for {width} columns"] = derived.products
        results[f"directions after {width} columns"] = direction.clone()
        direction += 1
    names = ("peaks", "masses", "moments", "target scores")
    return results | dict(zip(names, sums.unbind(1), strict=True))


def _exercise_rows(backend: Backend, device: torch.device, dtype: torch.dtype, vocabulary: int) -> dict[str, Tensor]:
    """The first two rows are equal, one aligned and one not. The third overlaps them."""
    generator = torch.Generator().manual_seed(0)
    row = 3 * torch.randn(vocabulary + 1, generator=generator, dtype=torch.float32, device="cpu")
    starts, targets, places = torch.tensor([[0, vocabulary + 1, 8], [5, 5, vocabulary - 1], [2, 0, 3]], device=device)
    rows = Rows(row.repeat(2).to(device, dtype), starts, targets, vocabulary, 1.3)
    gradients = torch.tensor([12.0, 0.5, -2.0, 0.3, 1.0], dtype=torch.float32, device=device).repeat(3, 1)
    gradients[1, 2:] *= -2
    into = rows.data.new_zeros(4, vocabulary)
    backend.differentiate_rows(rows, gradients, into, places)
    return dict(zip(_SCORES, backend.score_rows(rows).unbind(1), strict=True)) | {"gradients": into}
