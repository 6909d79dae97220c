"""The GPU engine. It may use `bundle` and the engines' interface, and reaches a card only through `dinserve.cuda`."""
