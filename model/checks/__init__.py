"""What a saved model is checked for before it is tuned."""
