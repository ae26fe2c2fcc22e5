"""What all scalers share. A scaler's own file says only what it measures, and what it does with that."""
