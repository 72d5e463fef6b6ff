"""CPU stand-ins for torch's variable-length flash kernel. Its schema and its derivative stay torch's own."""

import contextlib
from itertools import pairwise
from unittest import mock

import torch


@contextlib.contextmanager
def flash_on_a_cpu(fault=None):
    """Gives a list that gains an entry with each forward launch."""
    from replacements._layouts import flash

    launches = []

    def segments(query, key, query_starts, key_starts, max_q, max_k, scale, left, right):
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
        assert query_starts.diff().max() <= max_q
        assert key_starts.diff().max() <= max_k
        assert right == (None if left is None else 0)
        for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
            own, seen = query[slice(*queries)], key[slice(*keys)]
            shift = 0 if fault == "upper left" else len(seen) - len(own)
            distance = torch.arange(len(own))[:, None] + shift - torch.arange(len(seen))
            hidden = (distance < 0) | (distance > (len(seen) if left is None or fault == "no window" else left))
            scores = torch.einsum("qhd,khd->hqk", own, seen) * (scale or query.size(2) ** -0.5)
            yield slice(*queries), slice(*keys), scores.masked_fill(hidden, -torch.inf).softmax(2)

    def repeated(query, *others):
        assert all(each.stride(2) == 1 and each.dtype == query.dtype for each in (query, *others))
        return [each.repeat_interleave(query.size(1) // each.size(1), 1).float() for each in (query, *others)]

    def forward(query, key, value, *sizes, scale=None, window_size_left=None, window_size_right=None):
        assert sizes[4:] == (0.0, True, False)
        launches.append(len(query))
        queries, keys, values = repeated(query, key, value)
        parts = segments(queries, keys, *sizes[:4], scale, window_size_left, window_size_right)
        output = torch.cat([torch.einsum("hqk,khd->qhd", weights, values[seen]) for _, seen, weights in parts])
        return output.to(query.dtype), *(torch.empty(0) for _ in range(4))

    def backward(upstream, query, key, value, *saved, scale=None, window_size_left=None, window_size_right=None):
        queries, keys, values = repeated(query, key, value)
        gradients = [torch.zeros_like(each) for each in (queries, keys, values)]
        for own, seen, weights in segments(queries, keys, *saved[2:6], scale, window_size_left, window_size_right):
            by_weight = torch.einsum("qhd,khd->hqk", upstream[own].float(), values[seen])
            by_score = weights * (by_weight - (weights * by_weight).sum(2, True)) * (scale or query.size(2) ** -0.5)
            gradients[0][own] = torch.einsum("hqk,khd->qhd", by_score, keys[seen])
            gradients[1][seen] = torch.einsum("hqk,qhd->khd", by_score, queries[own])
            gradients[2][seen] = torch.einsum("hqk,qhd->khd", weights, upstream[own].float())
        pairs = zip(gradients, (query, key, value), strict=True)
        return tuple(each.unflatten(1, (like.size(1), -1)).sum(2).to(like.dtype) for each, like in pairs)

    flash._agrees.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        with mock.patch.object(flash, "_has_kernel", return_value=True):
            yield launches
    flash._agrees.cache_clear()
