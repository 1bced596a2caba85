"""What a score is set beside: another result, a trivial method, and the rows that the model was trained on."""
