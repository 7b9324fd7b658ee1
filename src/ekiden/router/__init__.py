"""The router: load balancing, hand-offs from prefill to decode workers, and failover."""
