"""Packs a batch into blocks, and runs each on the device."""
