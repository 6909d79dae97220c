"""Making requests and sending them. It may use no other part of `loadtest`."""
