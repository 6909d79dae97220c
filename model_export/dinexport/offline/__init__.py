"""`dinserve score` and `calibrate`. It may use `tables` and the top-level helpers."""
