"""The CPU back end: a forward pass is captured once as a graph, which native threads replay."""
