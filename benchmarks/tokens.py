"""Sees the tokens of each model call. A hook would make the features step aside."""

from unittest import mock

from torch import nn


def watching_tokens(model, note):
    """A context in which `note` gets the model's embedding and the token ids of each call."""
    watched, forward = set(model.get_input_embeddings().modules()), nn.Embedding.forward

    def noted(module, ids):
        if module in watched:
            note(module, ids)
        return forward(module, ids)

    return mock.patch.object(nn.Embedding, "forward", noted)
