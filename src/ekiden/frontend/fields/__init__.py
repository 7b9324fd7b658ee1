"""Another path to `ekiden.frontend.limits`."""
