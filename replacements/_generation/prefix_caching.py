"""Prefills once what all prompts start with, such as a system prompt. Each row then goes on as in a later turn."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from replacements._generation import turns
from replacements._generation.cache import with_company
from replacements._generation.decoder_call import DecoderCall
from replacements._layouts.prefix_tree import common_prefix

# The start takes a call. Copying its cache, and lining the keys up with each row's padding, take the host's time too.
_EXTRA_CALLS, _CALLS_PER_ROW = 2, 1 / 20
# A call of one token would take a mixer's decode kernel, which may compute a little differently from its scan.
_FEWEST_OWN_TOKENS = 2


def prefilled(forward: Callable[..., Any], call: DecoderCall, call_cost: float) -> turns.Continued | None:
    """For prompts without pictures. None if a plain prefill is cheaper."""
    count, width = call.tokens.shape
    overhead = (_EXTRA_CALLS + _CALLS_PER_ROW * count) * call_cost
    if (count - 1) * width <= overhead:  # Told without a wait for the device.
        return None
    rows = call.attended_tokens()
    start = rows[0][: min(common_prefix(rows[0], row[:-_FEWEST_OWN_TOKENS]) for row in rows)]
    if (count - 1) * len(start) <= overhead or call.columns_of_text() < width:
        return None
    longest = max(range(count), key=lambda at: len(rows[at]))
    columns, cache = width - len(rows[longest]) + len(start), deepcopy(call.cache)
    kept = [turns.Kept(np.array(start), None, getattr(cache, "layers", []))]
    plan = turns.planned(call, rows, kept, call_cost, one_call=False)
    if plan.cost + columns + overhead >= count * width:
        return None

    first = with_company(call, [longest])
    call.rows(call.tokens.new_tensor(first)).having(cache).run_columns(forward, 0, columns)  # It fills the kept layers.
    if len(first) > 1:
        cache.reorder_cache(call.tokens.new_zeros(1))
    done = turns.continued(forward, call, plan)
    return done._replace(tokens=done.tokens + len(first) * columns)
