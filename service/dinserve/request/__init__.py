"""A request and its rules. It may use `engines` and the layers below."""
