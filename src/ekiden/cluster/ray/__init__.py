"""Workers on a Ray cluster.

The front end (`launcher`) never imports Ray, whose calls can block for minutes and which ends its
process when it loses the cluster. A child process (`driver`) is Ray's driver instead. It owns one
`actor` for each worker, and each actor runs an ordinary engine process on its node.
"""
