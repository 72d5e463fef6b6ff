"""The kernels that a user chose for a GPU: flash attention and fla. Stand-ins note what transformers passes to them."""

import contextlib
import functools
import sys
from itertools import pairwise
from types import MethodType, ModuleType
from unittest import mock

import pytest
import torch

from tests.features.test_routes import on, route
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.setups.test_gpu_paths import checkpointed_by_hand
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_update, relative_error
from tests.support.flash import flash_on_a_cpu
from tests.support.stacks import OLDER_TRANSFORMERS, OLDEST, ROOT, installed
from tests.support.training import Scenario
from tests.support.worker import NEW, OLD, Worker

_FA2, _FA3, _FA4, _HUB = *(f"flash_attention_{n}" for n in (2, 3, 4)), "kernels-community/vllm-flash-attn3"


def varlen_kernel(name, launches, fault):
    """With the arguments in which the versions differ. It notes whether a launch had more keys than queries."""

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, window):
        assert causal
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        assert q.size(2) == v.size(2)
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert cu_seqlens_k.diff().max() <= max_seqlen_k
        assert fault != "head size"
        launches.append((len(q), len(k)))
        k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
        outputs = []
        for own, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            query, key, value = q[slice(*own)].double(), k[slice(*seen)].double(), v[slice(*seen)].double()
            shift = 0 if fault == "upper left" else len(key) - len(query)
            distance = torch.arange(len(query))[:, None] + shift - torch.arange(len(key))
            left = len(key) if window[0] in (-1, None) or fault == "no window" else window[0]
            scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or q.size(2) ** -0.5)
            weights = scores.masked_fill((distance < 0) | (distance > left), -torch.inf).softmax(2)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, value))
        output = torch.cat(outputs).to(q.dtype)
        return output.detach() if fault == "no backward" else output

    def second(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), deterministic=False,
    ):  # fmt: skip
        return attend(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size
        )

    def later(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        window_size=(None, None),
    ):  # fmt: skip
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend(q, k, v, *sizes, softmax_scale, causal, window_size), None

    return second if name == _FA2 else later


@contextlib.contextmanager
def installed_flash(name, fault=None):
    """Stands in for the import alone, so the rest of transformers' way to the kernel runs."""
    from transformers import modeling_flash_attention_utils as utils
    from transformers import modeling_utils
    from transformers.integrations.flash_attention import flash_attention_forward

    launches = []
    varlen = varlen_kernel(name, launches, fault)

    def dense(q, k, v, dropout_p=0.0, **options):
        starts = [torch.arange(len(each) + 1, dtype=torch.int32) * each.size(1) for each in (q, k)]
        sizes = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True))
        sizes |= {"max_seqlen_q": q.size(1), "max_seqlen_k": k.size(1)}
        output = varlen_kernel(_FA2, [], None)(*(each.flatten(0, 1) for each in (q, k, v)), **sizes, **options)
        return output.view_as(q)

    def imports(implementation, *_, **__):
        assert implementation == name
        with_cache = [None] if hasattr(utils, "_flash_with_kvcache_fn") else []
        return dense, varlen, *with_cache, utils._pad_input, utils._unpad_input

    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(vars(utils)))
        if hasattr(utils, "lazy_import_flash_attention"):
            utils._lazy_imports = imports
            utils.lazy_import_flash_attention(name)  # As when the model is loaded.
        else:
            utils.flash_attn_func, utils.flash_attn_varlen_func = dense, varlen
            utils._flash_supports_window_size, utils.flash_241 = True, True
        if "/" in name:
            from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks

            functions = modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping
            undo.enter_context(mock.patch.dict(functions, {name: flash_attention_forward}))
            undo.enter_context(mock.patch.dict(masks._global_mapping, {name: masks[_FA2]}))
        yield launches


def train_with_flash(scenario, name, fault=None):
    """The run, the launches of the user's kernel on a shared prompt, and all launches of torch's."""

    def choose(trainer):
        trainer.model.config._attn_implementation_internal = name

    scenario.customise = choose
    with flash_on_a_cpu() as torchs, installed_flash(name, fault) as launches:
        run = training.train(scenario)
    return run, sum(keys > queries and queries in run.calls for queries, keys in launches), len(torchs)


_ALTERNATING = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 16}
_MODELS = {
    "plain": {},
    "a scale": {"family": "granite", "model": {"attention_multiplier": 0.2}},
    "a window": {"family": "qwen3", "model": _ALTERNATING | {"head_dim": 8}},
    "narrow values": {"family": "deepseek_v3", "model": _LATENT | {"num_key_value_heads": 4}},
}


def _scenario(model, config=None, dtype="float32"):
    config = NON_REENTRANT | {"max_steps": 1} | (config or {})
    return Scenario(config, dtype=dtype, prompt_lengths=(10, 20), rewards="distinct", **_MODELS[model])


@pytest.mark.parametrize(
    ("version", "name", "model"),
    [
        (NEW, _FA2, "a scale"),
        (NEW, _FA3, "a window"),
        (NEW, _FA4, "narrow values"),
        (NEW, _HUB, "plain"),
        (OLD, _FA3, "a window"),
    ],
)
def test_the_tree_runs_on_the_users_flash_kernel(workers, version, name, model):
    # transformers 4 heeds only a GPU's autocast.
    half = _scenario(model, {"bf16": True}) if version == NEW else _scenario(model, dtype="bfloat16")
    run, users, torchs = workers(version, True)(train_with_flash, half, name)
    assert users >= 4  # Two layers, and their recomputation.
    assert torchs == 0
    assert run.warnings == []
    assert "sharing" in active_features(run)
    stock, truth = (workers(version, False)(training.train, each).gradients[0] for each in (half, _scenario(model)))
    assert relative_error(run.gradients[0], truth) < 2 * relative_error(stock, truth) < 0.2


def attend_over_a_tree(name, fault=None, window=None):
    """The kernel that served, the fallbacks, and the worst error of its values and gradients against rows alone."""
    from replacements._layouts import flash
    from replacements._layouts.prefix_tree import PrefixTree
    from replacements._layouts.visibility import Visibility

    tree, visibility = PrefixTree([tuple(range(30)), (*range(12), 50), (60, 61)], share=True), Visibility(window)
    generator = torch.Generator().manual_seed(0)
    *tensors, upstream = (torch.randn(len(tree.tokens), n, 16, generator=generator).bfloat16() for n in (4, 2, 2, 4))
    tensors = [each.requires_grad_() for each in tensors]
    with flash_on_a_cpu(), installed_flash(name, fault), mock.patch.object(flash._status, "fall_back") as warn:
        kernel = flash.choose(name, *tensors, 0.0, visibility)
        output = flash.FlashAttention(tree, visibility, upstream.device, kernel)(*tensors, dropout=0.0, scale=0.3)
        actual = [output, *torch.autograd.grad(output, tensors, upstream)]
    truth = torch.zeros(output.shape, dtype=torch.float64)
    for path in tree.paths.values():
        query, key, value = (each.double()[path].repeat_interleave(4 // each.size(1), 1) for each in tensors)
        seen = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path))).bool()
        weights = (0.3 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~seen, -torch.inf).softmax(2)
        truth[path] = torch.einsum("hqk,khd->qhd", weights, value)
    expected = [truth, *torch.autograd.grad(truth, tensors, upstream.double())]
    return kernel, [call.args[0] for call in warn.call_args_list], max(map(relative_error, actual, expected))


@pytest.mark.parametrize(
    ("fault", "window", "serves"),
    [
        (None, 7, True),
        ("no window", None, True),
        ("no window", 7, False),
        ("upper left", None, False),
        ("head size", None, False),
        ("no backward", None, False),
    ],
)
def test_torchs_kernel_takes_over_where_the_users_fails_the_self_check(workers, fault, window, serves):
    kernel, fallbacks, error = workers(NEW, True)(attend_over_a_tree, _FA3, fault, window)
    assert kernel == (_FA3 if serves else "torch")
    assert [_FA3 in each for each in fallbacks] == ([] if serves else [True])
    assert error < 0.01


@contextlib.contextmanager
def worker_on(stack):
    paths = f"{ROOT}:{installed(stack)}"
    with contextlib.closing(Worker(NEW, True, PYTHONPATH=paths)) as worker:
        yield worker


@pytest.mark.parametrize("stack", [OLDEST, *OLDER_TRANSFORMERS])
def test_older_transformers_reach_the_users_kernel_too(workers, stack):
    with contextlib.nullcontext(workers(stack, True)) if stack == OLDEST else worker_on(stack) as worker:
        kernel, fallbacks, error = worker(attend_over_a_tree, _FA2)
    assert (kernel, fallbacks) == (_FA2, [])
    assert error < 0.01


def train_with_fla(scenario, source):
    """The run as on an accelerator, and the rows of each call of the chunked kernel outside the probes."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as file

    name, rows, models = "torch_chunk_gated_delta_rule", [], []
    own = getattr(file, name)

    def noting(kernel, query, *args, **kwargs):
        if training.is_training(models[0]):
            rows.append(len(query))
        return kernel(query, *args, **kwargs)

    def from_the_hub(function, *args, **kwargs):
        return noting(functools.partial(type(function).forward, function), *args, **kwargs)

    def prepare(trainer):
        models.append(trainer.model)
        for mixer in (each for each in trainer.model.modules() if isinstance(each, file.Qwen3_5GatedDeltaNet)):
            if source == "attribute":
                mixer.chunk_gated_delta_rule = functools.partial(noting, own)
            elif source == "hub":
                function = next(it for key, it in mixer._kernel_funcs.items() if "chunk_gated" in key)
                vars(function).update(forward=MethodType(from_the_hub, function), _kernel_repo="kernels-community/fla")

    scenario.customise = prepare
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch("replacements._layouts.fla.needs_few_sizes", return_value=True))
        if source in ("package", "attribute"):
            sys.modules["fla.ops"] = ModuleType("fla.ops")
            undo.callback(sys.modules.pop, "fla.ops")
        if source in ("package", None):
            undo.enter_context(mock.patch.object(file, name, functools.partial(noting, own)))
        before = getattr(file, name)
        run = training.train(scenario)
        assert getattr(file, name) is before
    return run, set(rows)


_ONE_STEP = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "num_generations": 3, "max_steps": 1}


def _hybrid(config=NON_REENTRANT, **others):
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 9}
    return on("qwen3_5_text", config | _ONE_STEP | batches, rewards="distinct", **others)


@pytest.mark.parametrize(
    ("source", "scenario", "disabled", "sizes"),
    [
        ("package", _hybrid(), "", {4, 16}),
        ("hub", _hybrid(REENTRANT), "", {4, 16}),
        ("package", _hybrid(prompt_lengths=(1, 2), completion_lengths=(8, 12)), "", {16}),
        ("package", _hybrid(prompt_lengths=(20, 20)), "packing", {16}),
        (None, _hybrid(), "", {3, 9}),
    ],
    ids=["forked", "forked, from the Hub", "whole rows", "padded", "without fla"],
)
@pytest.mark.usefixtures("trusted")
def test_flas_kernel_gets_rows_in_few_sizes(workers, source, scenario, disabled, sizes):
    patched, rows = workers(NEW, True)(train_with_fla, scenario, source, flags={"PATCHER_DISABLE": disabled})
    stock = workers(NEW, False)(training.train, scenario)
    assert rows == sizes
    assert disabled or route(patched) == "forked state"
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)


@pytest.mark.usefixtures("trusted")
def test_and_as_a_mixers_attribute_on_older_transformers():
    with worker_on("transformers-5.12") as worker:
        _, rows = worker(train_with_fla, _hybrid(prompt_lengths=(20, 20)), "attribute")
    assert rows == {16}


@pytest.mark.usefixtures("trusted")
def test_stocks_own_size_gets_no_filler(workers):
    flags = {"PATCHER_DISABLE": "packing,merging,skipping"}
    assert workers(NEW, True)(train_with_fla, on("qwen3_5_text", _ONE_STEP), "package", flags=flags)[1] == {3}


def _hybrid_checkpointed_by_hand(build, model):
    return checkpointed_by_hand(False, build(model))


@pytest.mark.usefixtures("trusted")
def test_nor_does_a_call_whose_recomputation_would_lack_it(workers):
    scenario = _hybrid({}, prompt_lengths=(20, 20))
    scenario.adapt = functools.partial(_hybrid_checkpointed_by_hand, scenario.adapt)
    patched, rows = workers(NEW, True)(train_with_fla, scenario, "package")
    assert rows == {9}
    assert_same_update(patched, workers(NEW, False)(training.train, scenario))
