"""A front end's decisions: which worker, when to hand off, how to fail over."""
