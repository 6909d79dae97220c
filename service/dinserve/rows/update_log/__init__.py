"""The durable record of live updates, and of which version takes which. It may use `rows`, but not `remote`."""
