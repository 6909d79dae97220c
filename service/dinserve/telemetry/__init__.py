"""What operators see: metrics, logs and the request log. It may use `scoring` and the layers below."""
