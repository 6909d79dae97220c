"""What is in Redis: publishing it, and reading it through caches. It may use `update_log` and the rest of `rows`."""
