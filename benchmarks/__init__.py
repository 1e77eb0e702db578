"""Finback beside its peers. Run from the repository's root; docs/performance.md has the method."""
