"""Pure JAX functions of arrays: no Arrow, files or state."""
