"""The process around one core: its sockets, clock and compute thread."""
