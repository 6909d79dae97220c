"""The locustfile, and each benchmark's command, to run from the repository's root. They may use every folder here."""
