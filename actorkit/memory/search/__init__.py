"""Finds notes by their words, their meaning, their neighbours and their time.

A `Catalogue` gathers candidates, from an `Index` in memory or from PostgreSQL. `rank` orders them.
"""
