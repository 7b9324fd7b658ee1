"""Places where cache blocks outlive eviction and restarts."""
