"""Our torch model, which is also the oracle for the server. It may use only `dinserve`."""
