"""A seeded, virtual world that drives the real core and router through faults."""
