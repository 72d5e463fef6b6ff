"""What pictures and token types change about a row: which others it equals, and whether it may be skipped."""

from collections.abc import Hashable

import numpy as np
import torch

from replacements._distributed.agreement import all_reduce_max
from replacements._model.content import contents
from replacements._probes import towers
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Row
from replacements._step_aside import StepAside, require

# A merged call's pixels are copied when its rows are taken, when it is made, and twice by the model.
_COPIES_OF_PIXELS = 4


def towers_of(request: Request) -> tuple[int, ...]:
    """Raises StepAside if the batch's pictures have to stay in the calls that TRL would make."""
    inspected, batch = request.inspected, request.batch
    counts = batch.extras.pixels() or [0]
    sharded = inspected.findings.engine.joint_forward
    if sharded and towers.candidates(inspected) and all(all_reduce_max([any(counts), not all(counts)])):
        raise StepAside("some rows have no picture, and every rank's call has to reach the sharded vision tower")
    if not any(counts):
        return ()

    def find() -> tuple[int, ...]:
        number = counts.index(min(filter(None, counts)))
        tokens = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask} | batch.extras.token_types
        row = {name: values[number : number + 1] for name, values in tokens.items()}
        return towers.find_towers(inspected, row | batch.extras.images_of([number]))

    return inspected.findings.once("towers", find, on_this_rank=not (sharded and towers.candidates(inspected)))


def keyed_by_pictures(rows: list[Row], batch: Batch) -> list[Row]:
    """Rows then share a prefix only if their whole prompts, pictures and token types are equal.

    A picture's tokens may attend in both directions, so a shared prefix must not end among them.
    """
    if batch.extras.why_not_packed() is None:
        return rows
    starts: dict[Hashable, int] = {}
    result = []
    for row, (pictures, pixels, fingerprint), types in zip(rows, _pictures(batch), _token_types(batch), strict=True):
        start = row.tokens[: max(row.prompt_length, types.shape[1])], pictures, types.tobytes()
        first = -starts.setdefault(start, len(starts) + 1) if pictures or types.size else row.tokens[0]
        result.append(
            row._replace(tokens=(first, *row.tokens[1:]), pictures=pictures, pixels=pixels, fingerprint=fingerprint)
        )
    return result


def idle_rows(request: Request, rows: list[Row], without_gradient: list[bool]) -> list[bool]:
    """Those that may run without a backward pass. Raises StepAside if none may."""
    with_pictures = [row for row in rows if row.pictures]
    if not with_pictures:
        return without_gradient
    require(not request.inspected.engine.joint_forward, "every rank's call has to reach the sharded vision tower")
    trained = {row.pictures for row in with_pictures if not without_gradient[row.number]}
    # Stock gives the tower a gradient of zero, which Adam tells from none, and for which other ranks would wait.
    if not trained and (request.needs_backward or not request.pictures.have_trained):
        trained = {min(with_pictures, key=lambda row: len(row.tokens)).pictures}
    # In a call of its own, an idle row would have its pictures encoded again.
    return [without_gradient[row.number] and row.pictures not in trained for row in rows]


def require_in_all_rows_or_none(rows: list[Row]) -> None:
    is_uniform = len({bool(row.pictures) for row in rows}) == 1
    require(is_uniform, "only some rows have pictures, and every call has to reach the vision tower")


def bytes_per_token(batch: Batch) -> float:
    return (
        _COPIES_OF_PIXELS * sum(each.values.nbytes for each in batch.extras.images.values()) / batch.input_ids.numel()
    )


def _pictures(batch: Batch) -> list[tuple[int, int, int]]:
    """Each row's `Row.pictures`, `Row.pixels` and `Row.fingerprint`."""
    if not batch.extras.images:
        return [(0, 0, 0)] * len(batch.input_ids)
    tensors, counts = zip(*batch.extras.images.values(), strict=True)  # The pixels come first.
    numbers: dict[Hashable, int] = {}
    own = zip(contents(tensors, counts), batch.extras.pixels(), strict=True)
    return [
        (size and numbers.setdefault(content, len(numbers) + 1), size, content.fingerprint) for content, size in own
    ]


def _token_types(batch: Batch) -> list[np.ndarray]:
    """Each row's [kinds, attended tokens], up to the last that is not 0."""
    stacked = torch.stack([each.long() for each in (batch.attention_mask, *batch.extras.token_types.values())], 1)
    attended = (row[1:, row[0] != 0] for row in stacked.cpu().numpy())
    return [types[:, : np.flatnonzero(types.any(0)).max(initial=-1) + 1] for types in attended]
