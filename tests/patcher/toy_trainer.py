"""A trainer with the shape of TRL's and none of its content."""

import json

from patcher.transforms._identify import measure

SOURCE = '''\
class GRPOTrainer:
    def __init__(self, model=None):
        if model:
            add_fused_lm_head(model, temperature=self.temperature)

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, compute_entropy=False, pixels=None
    ):
        """Scores."""
        return model(input_ids), None

    def training_step(self, model, inputs, count):
        loss = super().training_step(model, inputs, count)
        return loss

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if return_outputs:
            raise ValueError("no")
        return self._compute_loss(model, inputs)

    def _compute_loss(self, model, inputs):
        ids, counted = inputs["ids"], inputs["completion_mask"]
        attended = join(inputs["prompt_mask"], counted)
        trained = counted * inputs["tool_mask"]
        logps, _ = self._get_per_token_logps_and_entropies(model, ids, attended, 3)
        return total(logps, trained)
'''


def write_fingerprints(path):
    """Makes the toy the trainer of two tested releases."""
    prints = measure(SOURCE, "")[1]
    path.write_text(json.dumps({"GRPOTrainer": {"0.24.0": prints, "1.20.0": prints}}))
