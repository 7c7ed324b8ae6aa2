"""What compare, npde and vpc share: reading tables of predictions, and matching their records. Needs no JAX."""
