"""A server's models: which there are, each with its versions, and a request that names several."""
