"""One loaded model's pipeline, from a request to its reply. It may use `rows` and the layers below."""
