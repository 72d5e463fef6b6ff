"""The two operators, `linear_logprobs` and `selected_logprobs`, and their back ends."""
