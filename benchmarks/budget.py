"""The budget's estimates, against the memory and the time that model calls really take. A step of the GPU check."""

import contextlib
import io
import tempfile
import warnings

import torch

import patcher
from benchmarks import measure
from benchmarks.training_run import Setting, build_trainer

_ROW, _PROMPT = 128, 32
_HEADS_OWN_MB = 256  # Its tile and a strip of its weights, which do not grow with the tokens.


def _calls(trainer, device, sizes):
    """For calls of each size: the estimated and the true peak in MB, and the seconds."""
    from replacements._model.costs import call_cost
    from replacements._probes.inspector import Inspector
    from replacements._probes.memory import footprint_of
    from replacements._scoring.ladder import Rung, peak_bytes

    model = trainer.accelerator.prepare_model(trainer.model).train()
    inspected = Inspector().for_scoring(model, trainer.accelerator.device)
    rows = []
    for tokens in sizes:
        ids = torch.randint(3, model.config.vocab_size, (tokens // _ROW, _ROW), device=device)

        def call(ids=ids):
            scores = trainer._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), _ROW - _PROMPT)
            scores[0].sum().backward()

        call()  # The probes, and the gradients, for which the budget leaves room apart.
        peak = measure.PeakMemory(device)
        seconds = measure.best_seconds(call, device, repeats=3)
        estimate = peak_bytes(footprint_of(inspected, ids.device, _ROW), Rung(), tokens) / 2**20
        rows.append((tokens, estimate, peak.megabytes(), seconds))
    return rows, call_cost(inspected.model, trainer.accelerator.device)


def _estimates(folder, device, sizes, checkpointed):
    with tempfile.TemporaryDirectory() as output:
        trainer = build_trainer(Setting("rollouts", folder, None, device, "bfloat16", 1), output)
        if checkpointed:
            trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            trainer.model.gradient_checkpointing_disable()
        # A quarter of the tokens, where every activation is kept.
        return _calls(trainer, device, sizes if checkpointed else [max(size // 4, _ROW) for size in sizes])


def _nearly_full(folder, device, megabytes_left):
    """The model calls of a step, and whether one ran out of memory."""
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        trainer = build_trainer(
            Setting("nothing-to-save", folder, None, device, "bfloat16", 2), output, logging_steps=1
        )
        free = torch.cuda.mem_get_info()[0] if device == "cuda" else 0  # A host would swap, or kill the process.
        ballast = torch.empty(max(free - megabytes_left * 2**20, 0), dtype=torch.uint8, device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        del ballast
    assert patcher.status().features["merging"].active, patcher.status()
    calls = max(log.get("patcher/model_calls", 0) for log in trainer.state.log_history)
    return calls, any("ran out of memory" in str(warning.message) for warning in caught)


def report(folder, device, sizes):
    """Prints two tables, and returns what is wrong."""
    problems = []
    # The estimates are for the user's own checkpointing.
    environment = {"PATCHER_DISABLE": "activations"} | (measure.FOR_MEMORY if device == "cpu" else {})
    measure.print_header("checkpoints", "tokens", "estimated", "true peak", "time", "the host's time, as tokens")
    for checkpointed in (True, False):
        rows, host = measure.in_new_process(_estimates, folder, device, sizes, checkpointed, environment=environment)
        for tokens, estimate, peak, seconds in rows:
            # The smallest call is nearly all the host's time, and the largest nearly all arithmetic.
            host_time = f"{rows[0][3] / (rows[-1][3] / rows[-1][0]):,.0f}, estimated {host:,.0f}" * (
                tokens == rows[0][0]
            )
            measure.print_row(
                checkpointed, tokens, f"{estimate:,.0f} MB", f"{peak:,.0f} MB", f"{seconds:.3f} s", host_time
            )
            if not peak <= estimate + _HEADS_OWN_MB:
                problems.append(f"A call of {tokens} tokens takes {peak:,.0f} MB, and {estimate:,.0f} were estimated.")
    print()
    measure.print_header("memory left", "model calls a step", "ran out of memory")
    for megabytes in (2048, 8192) if device == "cuda" else (2048,):
        calls, ran_out = measure.in_new_process(_nearly_full, folder, device, megabytes)
        measure.print_row(f"{megabytes:,} MB", calls, ran_out)
        problems += [f"With {megabytes:,} MB left, the budget allowed a call that ran out of memory."] * ran_out
    return problems
