"""Stands in for CUDA graphs on a CPU, so that the code around them is tested there too."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from tests.support.models import DEVICE


def tensors_in(value):
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, Tensor)]


class Recording(TorchDispatchMode):
    """As in a CUDA graph, no Python runs in a replay, and nothing is allocated or read anew."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # Aliases keep their shape if the tensor is later reshaped in place.
        frozen = _pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in tensors_in(frozen) if not each.is_mkldnn}
        outputs = tensors_in(result)
        is_new = any(each.untyped_storage().data_ptr() not in given for each in outputs)
        if is_new or (function._schema.is_mutable and torch.Tag.inplace_view not in function.tags):
            self.operators.append((function, frozen[0], frozen[1], [each.detach() for each in outputs if is_new]))
        return result

    def replay(self):
        with torch._C._DisableAutocast():  # Its casts are among the operators.
            for function, args, kwargs, outputs in self.operators:
                for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=False):
                    output.copy_(value)


@contextlib.contextmanager
def recorded_graphs():
    if DEVICE != "cpu":
        yield
        return
    from replacements._generation import replay
    from replacements._model.inductor import Kernel

    launch = Kernel.__call__

    def captured(run, device):
        with Recording() as recording:
            return run(), recording.replay

    def recorded_launch(kernel, inputs):
        """A compiled kernel passes by torch's dispatcher, so a recording has to be told of it."""
        recording = _get_current_dispatch_mode()
        if not isinstance(recording, Recording):
            return launch(kernel, inputs)
        with _disable_current_modes():
            result = launch(kernel, inputs.copy())
        recording.operators.append((lambda *own: launch(kernel, list(own)), inputs, {}, tensors_in(result)))
        return result

    with (
        mock.patch.multiple(replay, captured=captured, require_graphs_on=lambda device: None),
        mock.patch.object(Kernel, "__call__", recorded_launch),
    ):
        yield
