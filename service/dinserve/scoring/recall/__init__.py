"""A request's histories and maps of hits, made of its user's stored events as the trainer makes them of a log's."""
