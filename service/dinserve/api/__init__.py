"""HTTP: the application, its routes and protocols, and running it. It may use `runtime` and the layers below."""
