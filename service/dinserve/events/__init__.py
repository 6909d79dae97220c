"""Users' events, and the file or Redis that keeps them. It may use `rows` and the layers below."""
