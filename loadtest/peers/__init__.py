"""The servers and frameworks that we are compared with. It may use no other part of `loadtest`."""
