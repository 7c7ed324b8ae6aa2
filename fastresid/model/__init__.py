"""Frozen, validated descriptions of fitted models."""
