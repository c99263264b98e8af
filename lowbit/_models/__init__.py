"""What torch and Flax share when a whole model is packed or loaded. It imports neither."""
