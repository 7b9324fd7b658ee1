"""One engine's decisions. It has no clock, socket or thread: events in, commands out."""
