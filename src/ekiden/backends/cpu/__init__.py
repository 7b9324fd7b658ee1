"""The CPU back end: operations are recorded once on a tape, which native threads replay."""
