"""Ways to be wrong or slow that only a GPU has. Each is tested by what we pass to torch."""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.features.test_training import FEATURES, ONE_AT_A_TIME
from tests.parity.scenarios import NON_REENTRANT
from tests.scoring.test_models import hook_the_head
from tests.support import training
from tests.support.batches import errors_against_rows_alone, padded
from tests.support.comparing import active_features, assert_same_update
from tests.support.models import VOCABULARY
from tests.support.training import Scenario, build_trainer, is_training
from tests.support.worker import NEW, OLD

_UNPACKED = {"PATCHER_DISABLE": "packing"}


@pytest.mark.parametrize("query_heads", [1, 4])
@pytest.mark.parametrize("length", [33, 65, 600])
def test_one_key_head_under_a_window_never_has_a_stride_of_zero(length, query_heads):
    from replacements._layouts import batched
    from replacements._layouts.prefix_tree import PrefixTree
    from replacements._layouts.visibility import Visibility

    tree = PrefixTree([tuple(range(length)), (*range(9), 1000)], share=True)
    query, key = (torch.empty(len(tree.tokens), heads, 8, device="meta") for heads in (query_heads, 1))
    with mock.patch(
        "torch.nn.functional.scaled_dot_product_attention", side_effect=lambda query, *_, **__: query
    ) as sdpa:
        attention = batched.BatchedAttention(tree, Visibility(window=16), query, needs_mask=False)
        attention(query, key, key, lambda *tensors: batched.fused_attention(*tensors, dropout=0.0, scale=None))
    assert any(call.args[3] is not None for call in sdpa.call_args_list)
    for call in sdpa.call_args_list:
        assert all(each.size(1) == query_heads and 0 not in each.stride() for each in call.args[1:3])


def widths_and_errors(rows):
    trainer = build_trainer(Scenario(family="mistral", model={"num_key_value_heads": 1, "sliding_window": 16}))
    with training.counting_tokens(trainer.model.train()) as counts:
        trainer._get_per_token_logps_and_entropies(trainer.model, *padded(rows))
    return [tokens // len(rows) for tokens in counts[2]], errors_against_rows_alone(trainer, rows)


@pytest.mark.parametrize("rows", [[([5] * 20, [6] * 13), ([7] * 3, [8] * 20)], [([5] * 20, [6] * 13), ([7], [8])]])
def test_nor_does_a_padded_call_have_the_width_at_which_the_models_own_would_matter(workers, rows):
    widths, errors = workers(NEW, True)(widths_and_errors, rows, flags=_UNPACKED)
    assert widths == [34]
    assert max(errors.values()) < 1e-5


def train_and_note_attention(scenario):
    """The rows and width of each call of attention, recomputations included, and whether cuDNN could take it."""
    calls, sdpa, models = [], torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, *args, **options):
        assert is_training(models[0]) or not torch.backends.cuda.cudnn_sdp_enabled(), "a probe would build a plan"
        if is_training(models[0]):
            calls.append((query.size(0), query.size(2), torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(query, *args, **options)

    scenario.customise = lambda trainer: models.append(trainer.model)
    torch.backends.cuda.enable_cudnn_sdp(True)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", noting):
        run = training.train(scenario)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return run, calls


@pytest.mark.parametrize("multiple", [None, 16])
@pytest.mark.parametrize("disabled", ["packing", "packing,merging,skipping"])
def test_cudnn_sees_no_shape_of_a_kind_that_stock_would_not_repeat(workers, multiple, disabled):
    config = NON_REENTRANT | {"pad_to_multiple_of": multiple, "max_steps": 3}
    scenario = Scenario(config, prompt_lengths=(3, 20))
    patched, calls = workers(NEW, True)(train_and_note_attention, scenario, flags={"PATCHER_DISABLE": disabled})
    assert_same_update(patched, workers(NEW, False)(training.train, scenario))
    assert all(width % (multiple or 1) == 0 for _, width, _ in calls)
    assert all(rows == 4 and multiple for rows, _, cudnn in calls if cudnn)
    if multiple and "merging" in disabled:
        assert all(cudnn for _, _, cudnn in calls)


def checkpointed_by_hand(reentrant, model):
    def run(forward, states, **options):
        return checkpoint(functools.partial(forward, **options), states, use_reentrant=reentrant)

    for layer in model.model.layers:
        layer.forward = functools.partial(run, layer.forward)
    return model


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.usefixtures("trusted")
def test_checkpoints_that_we_cannot_reach_get_no_setting_that_their_recomputation_would_lack(workers, reentrant):
    scenario = Scenario(adapt=functools.partial(checkpointed_by_hand, reentrant))
    patched, calls = workers(NEW, True)(train_and_note_attention, scenario)
    assert_same_update(patched, workers(NEW, False)(training.train, scenario))
    assert active_features(patched) & FEATURES == FEATURES - {"packing", "sharing"}
    assert {cudnn for _, _, cudnn in calls} == {True}


class Costs(TorchDispatchMode):
    """Counts the operators that make a host wait, and new float32 tensors of the head's shape."""

    waits = copies = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1])
        self.waits += by_mask or name in ("nonzero", "_local_scalar_dense", "equal")
        is_new = isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable)
        self.copies += is_new and result.shape == (VOCABULARY, 32) and result.dtype == torch.float32
        return result


def costs_of_a_call(scenario, tokens):
    import patcher

    trainer = build_trainer(scenario)
    batch = padded([([5, 6], [3 + number % 7 for number in range(tokens)])])
    trainer._get_per_token_logps_and_entropies(trainer.model, *batch)  # The probes.
    with Costs() as costs:
        trainer._get_per_token_logps_and_entropies(trainer.model, *batch)[0].sum().backward()
    return costs.waits, costs.copies, patcher.status().features["head"].reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "head"),
    [
        (Scenario(lora={"modules_to_save": ["lm_head"]}, dtype="bfloat16"), ""),
        (Scenario(dtype="bfloat16", customise=hook_the_head), "the model's own logits are scored in chunks"),
    ],
    ids=["modules_to_save", "any other head"],
)
@pytest.mark.usefixtures("trusted")
def test_more_chunks_bring_no_more_host_waits_or_copies_of_the_heads_gradient(workers, scenario, head):
    few, many = (
        workers(OLD, True)(costs_of_a_call, scenario, n, flags={"PATCHER_CHUNK_MB": "0.01"}) for n in (50, 400)
    )
    assert few == many
    assert few[0] > 0
    assert few[2].partition(",")[0] == head


@pytest.mark.slow
def test_a_saved_head_that_is_tied_to_saved_embeddings_is_fused(train_both):
    lora = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    patched, stock = train_both("1.13.0", Scenario(ONE_AT_A_TIME, model={"tie_word_embeddings": True}, lora=lora))
    assert patched.status.features["head"][:2] == (True, "")
    assert active_features(patched) >= FEATURES
    assert_same_update(patched, stock)


def _cannot_tell(device):
    raise RuntimeError("The device doesn't support querying the available free memory")


_ALLOCATOR = {"memory_allocated": lambda device: 100, "memory_reserved": lambda device: 150}
_PROPERTIES = {"get_device_properties": lambda device: SimpleNamespace(total_memory=1000)}
_APPLE = {"recommended_max_memory": lambda: 1000, "current_allocated_memory": lambda: 100}


@pytest.mark.parametrize(
    ("kind", "functions", "free"),
    [
        ("xpu", _ALLOCATOR | _PROPERTIES | {"mem_get_info": lambda device: (700, 1000)}, 750),
        (
            "cuda",
            _ALLOCATOR | {"mem_get_info": lambda _: (700, 1000), "get_per_process_memory_fraction": lambda _: 0.5},
            400,
        ),
        ("xpu", _ALLOCATOR | _PROPERTIES, 900),
        ("xpu", _ALLOCATOR | _PROPERTIES | {"mem_get_info": _cannot_tell}, 900),
        ("mps", _APPLE | {"driver_allocated_memory": lambda: 150}, 900),
    ],
    ids=["xpu", "a share for each process", "xpu on torch 2.5", "an xpu that cannot tell", "mps"],
)
def test_free_memory_is_the_accelerators_own(kind, functions, free):
    from replacements._model import memory

    assert all(
        hasattr(getattr(torch, kind), name)
        for name in functions.keys() - {"mem_get_info", "get_per_process_memory_fraction"}
    )
    with mock.patch("torch.get_device_module", return_value=SimpleNamespace(**functions)):
        assert memory.free_memory(torch.device(kind)) == free


def test_and_never_the_hosts():
    from replacements._model import memory
    from replacements._step_aside import StepAside

    with mock.patch("torch.get_device_module", return_value=object()), pytest.raises(StepAside, match="MAX_TOKENS"):
        memory.free_memory(torch.device("xla"), 1)


def free_under_a_limit_on_address_space(room):
    import psutil

    from replacements._model import memory

    limit = psutil.Process().memory_info().vms + room
    with mock.patch.object(psutil.Process, "rlimit", return_value=(limit, limit)):
        return memory.free_memory(torch.device("cpu"))


def test_a_limit_on_address_space_counts():
    assert 0.9 * 2**26 < free_under_a_limit_on_address_space(2**26) <= 1.1 * 2**26


@pytest.mark.parametrize(
    ("message", "counts"),
    [("could not create a primitive", True), ("could not create a primitive descriptor for a matmul", False)],
)
def test_onednn_runs_out_of_memory_in_its_own_words(message, counts):
    from replacements._ops.out_of_memory import is_out_of_memory

    assert is_out_of_memory(RuntimeError(message)) == counts


def bytes_per_token_on(capability, longest_row):
    from replacements._probes.inspector import Inspector
    from replacements._probes.memory import footprint_of

    model = training.build_trainer(Scenario()).model
    inspected = Inspector().for_scoring(model, model.device)
    footprint_of(inspected, model.device, 1)  # The probe, on the real device.
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        return footprint_of(inspected, torch.device("cuda"), longest_row).layer


def test_the_budget_counts_the_square_of_scores_where_attention_is_not_fused(workers):
    costs = {
        (gpu, row): workers(NEW, True)(bytes_per_token_on, gpu, row) for gpu in [(7, 5), (9, 0)] for row in (1, 1001)
    }
    assert costs[(9, 0), 1001] == costs[(9, 0), 1]
    assert costs[(7, 5), 1001] - costs[(7, 5), 1] >= 1000 * 4 * 4  # Four heads, in float32.


def operators_of(scenario):
    names = set()

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.add(str(function))
            return function(*args, **kwargs or {})

    with Names():
        training.train(scenario)
    return names


def test_no_operator_lacks_a_deterministic_cuda_kernel(workers):
    scenario = Scenario({"top_entropy_quantile": 0.5, "entropy_coef": 0.1, "max_steps": 1})
    ours, stocks = (workers(NEW, patched)(operators_of, scenario) for patched in (True, False))
    assert "aten.index_copy.default" in ours
    assert not [name for name in ours - stocks if re.match(r"aten\.(median\.dim|kthvalue|put|histc|bincount)", name)]
