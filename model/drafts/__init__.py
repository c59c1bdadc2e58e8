"""Draft heads: one layer that guesses a model's next hidden state from its last."""
