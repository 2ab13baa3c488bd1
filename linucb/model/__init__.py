"""What is learned: the Sherman-Morrison step, the ledger that guards it, and the model."""
