"""From any ranker, as its own graph, to a verified bundle. It may use `export`, `graph` and the layers below."""
