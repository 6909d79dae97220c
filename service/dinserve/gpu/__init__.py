"""The GPU engine. It reaches the card only through `dinserve.cuda`."""
