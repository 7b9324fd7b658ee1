"""The layout of cache memory, its ledger, and the rules for each kind of group."""
