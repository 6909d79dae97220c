"""A worker: admission, batching and versions. It may use `telemetry` and the layers below."""
