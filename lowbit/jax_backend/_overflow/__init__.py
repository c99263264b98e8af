"""`watch` in JAX."""
