"""Feeds the model a packed row."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from replacements._model.inspected import Inspected
from replacements._packing.attention import packed_attention
from replacements._packing.layout import Layout, Strand
from replacements._packing.record import Record
from replacements._packing.rows import Row, Tokens
from replacements._packing.split import Split
from replacements._passes.model_pass import Feed, feed_without_scores


def packed_feed(
    inspected: Inspected,
    rows: Sequence[Row],
    records: dict[Tokens, Record | None],
    completion_width: int,
    device: torch.device,
    *,
    share: bool,
    every_token: bool,
    group: dist.ProcessGroup | None = None,
) -> Feed:
    """A completion's last token predicts nothing, so it runs only if `every_token` is asked for.

    With `group`, attention expects each of its ranks to run one slice of the feed.
    """
    strands = [
        Strand(row.prompt + row.completion[: None if every_token else -1], len(row.prompt), records.get(row.prompt))
        for row in rows
    ]
    layout = Layout(strands, share=share)
    sources, targets, destinations = list[int](), list[int](), list[int]()
    for number, (row, strand) in enumerate(zip(rows, strands, strict=True)):
        last_of_prompt = len(row.prompt) - 1 - (len(strand.record.tokens) if strand.record else 0)
        sources += layout.packed_indices(number)[last_of_prompt:][: len(row.completion)]
        targets += row.completion
        destinations += range(row.number * completion_width, row.number * completion_width + len(row.completion))
    source, target, destination = torch.tensor([sources, targets, destinations], dtype=torch.long, device=device)
    scope = packed_attention(inspected, layout, split=None if group is None else Split(group, len(layout.tokens)))
    return Feed(
        layout.model_inputs(device), torch.zeros_like(source), source - len(layout.tokens), target, destination, scope
    )


def recording_feed(inspected: Inspected, record: Record, parent: Record | None, device: torch.device) -> Feed:
    """Fills `record`, running only the tokens that `parent` lacks."""
    layout = Layout([Strand(record.tokens, len(record.tokens) + 1, parent)], share=False)
    return feed_without_scores(layout.model_inputs(device), packed_attention(inspected, layout, record))
