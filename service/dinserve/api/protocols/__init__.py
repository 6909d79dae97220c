"""Each protocol's bodies, as our requests and replies. It may use what `api` may."""
