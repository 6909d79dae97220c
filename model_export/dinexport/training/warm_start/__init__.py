"""Going on from an earlier run: what it stores, and whether today's config and log fit it."""
