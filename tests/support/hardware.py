"""Machines to plan for, with room for any model."""

from finback.runners.plan import UNLIMITED, Gpu, Hardware

CPU = Hardware("", UNLIMITED, 1)
CARD = Hardware("", UNLIMITED, 1, gpu=Gpu("a card", UNLIMITED, UNLIMITED))
