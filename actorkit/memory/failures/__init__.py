"""Explains failures, and learns from them.

`why` and `failure_patterns` analyse the trace. `Adaptive` tries remedies for a tool that fails.
"""
