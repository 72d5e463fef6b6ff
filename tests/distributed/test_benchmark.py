import sys

from benchmarks.ranks import on_ranks
from tests.distributed.launch import Job, launch


def train_rank(arguments, engine):
    from benchmarks import ddp

    return ddp.train_rank(*arguments)


def on_forked_ranks(function, who, setting, ranks):
    """New processes would take longer to import their libraries than to train."""
    return launch("ddp", {"job": Job((who, setting), function=train_rank)}, patched=who != "TRL", ranks=ranks)["job"]


def test_the_ddp_benchmark_compares_its_three_runs(monkeypatch, capsys):
    from benchmarks import ddp

    monkeypatch.setattr(ddp, "on_ranks", on_forked_ranks)
    monkeypatch.setattr(sys, "argv", ["ddp", "--workload", "uneven-tied", "--steps", "1"])
    ddp.main()
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["TRL", "PATCHER_DISABLE=balancing", "grpo-patcher"]
    stock, at_home, balanced = (int(row[3].replace(",", "")) for row in rows)
    assert 0 < balanced < at_home < stock
    assert 0 < float(rows[2][5]) < 1e-4


def rank_and_count():
    import torch

    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def test_its_own_ranks_meet():
    assert on_ranks(rank_and_count) == [(0, 2), (1, 2)]
