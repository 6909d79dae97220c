"""Two models in one request, against a request for each."""
