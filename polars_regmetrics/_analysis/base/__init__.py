"""What all analyses share: their context, their default metrics, and estimation."""
