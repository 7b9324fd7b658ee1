"""Capacity planning: the real core and router replay a trace in virtual time."""
