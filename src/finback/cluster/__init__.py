"""Ranks and replicas: runners in processes of their own, driven by engines in this one."""
