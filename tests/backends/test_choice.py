import sys

import pytest
import torch

import patcher
from replacements import linear_logprobs
from replacements._ops.backends import choice

CPU = torch.device("cpu")


def score():
    return linear_logprobs(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([0])).logprobs.exp().item()


@pytest.mark.parametrize(
    ("flag", "value", "backend"),
    [
        ("PATCHER_BACKEND", "auto", "cpu"),
        ("PATCHER_BACKEND", "cpu", "cpu"),
        ("PATCHER_BACKEND", "torch", "torch"),
        ("PATCHER_DISABLE", "native", "torch"),
    ],
)
def test_flags_pick_the_back_end(monkeypatch, flag, value, backend):
    monkeypatch.setenv(flag, value)
    monkeypatch.setenv("PATCHER_STRICT", "1")
    assert choice.backend_for(CPU).name == patcher.status().backend == backend
    assert patcher.status().features["native"].active == (backend != "torch")


def test_a_back_end_for_another_device_is_an_error(monkeypatch):
    monkeypatch.setenv("PATCHER_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="PATCHER_BACKEND=cuda cannot be honoured: the tensors are on cpu"):
        score()


def test_without_the_extension_torch_runs_and_says_so_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "_grpo_kernels", None)
    with pytest.warns(patcher.FallbackWarning, match="torch back end: the kernels were not built") as caught:
        assert [score(), score()] == pytest.approx([0.25, 0.25])
    assert len(caught) == 1
    assert patcher.status().backend == "torch"


@pytest.mark.parametrize(("flag", "value"), [("PATCHER_STRICT", "1"), ("PATCHER_BACKEND", "cpu")])
def test_without_the_extension_a_demand_for_it_is_an_error(monkeypatch, flag, value):
    monkeypatch.setitem(sys.modules, "_grpo_kernels", None)
    monkeypatch.setenv(flag, value)
    with pytest.raises(RuntimeError, match=f"{flag}.*were not built"):
        score()


def test_other_devices_get_torch():
    with pytest.warns(patcher.FallbackWarning, match="no compiled kernels for mps"):
        assert choice.backend_for(torch.device("mps")).name == "torch"
