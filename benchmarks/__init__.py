"""Compares Finback with other engines. Run from the repository's root.

docs/performance.md describes the method.
"""
