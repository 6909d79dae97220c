"""`dinserve score`, `calibrate`, `join` and `events load`. It may use every other layer."""
