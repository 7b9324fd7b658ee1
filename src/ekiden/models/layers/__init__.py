"""The layers that families share. Each is built from a `Scope` and maps a tensor to one."""
