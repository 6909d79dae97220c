"""`dinserve train`. It may use `export` and the layers below."""
