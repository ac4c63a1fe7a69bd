"""Exploring, checking and evaluating."""
