"""The scheduler and the hand-off. It has no clock, socket or thread: events in, commands out."""
