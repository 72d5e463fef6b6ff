"""The rows that a deal gives one rank, round by round, and the way home for their scores."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from replacements._balancing import batches
from replacements._balancing.batches import Fields
from replacements._balancing.offers import Deal
from replacements._distributed.exchange import Exchange
from replacements._scoring.extras import take


class Hosted:
    """All ranks make one together."""

    def __init__(self, deal: Deal, batch: Fields, device: torch.device) -> None:
        self._exchange = Exchange(deal.homes, deal.hosts, device)
        self.batch = batches.hosted(batch, deal.shapes, self._exchange)
        """Its last row is a filler."""
        own = deal.rounds[deal.hosts == dist.get_rank()]
        self.rounds: list[list[int]] = [np.flatnonzero(own == at).tolist() for at in range(len(deal.gradients))]
        """Each round's rows, by their place in `batch`."""
        self.filler, self.rows_at_home = len(own), len(batch["prompt_ids"])

    def filled(self, rows: list[int], size: int) -> Fields:
        """A copy of these rows, and fillers up to a whole number of micro-batches."""
        return batches.blanked(take(self.batch, self._with_fillers(rows, size)), len(rows))

    def without_fillers(self, values: Tensor, size: int) -> Tensor:
        """`values` has an entry for each row of every round's `filled`. The result is in the order of `batch`."""
        rows = [row for each in self.rounds for row in self._with_fillers(each, size)]
        return values[np.unique(rows, return_index=True)[1].tolist()]

    def send_home(self, values: Tensor) -> Tensor:
        """`values` is in the order of `batch`. The result has an entry for each of this rank's own rows."""
        return self._exchange.send_home(values[: self.filler])

    def _with_fillers(self, rows: list[int], size: int) -> list[int]:
        return rows + rows[-1:] * (-len(rows) % size) or [self.filler] * size
