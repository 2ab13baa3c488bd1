"""From a model's means and widths to probabilities, and from those to a choice."""
