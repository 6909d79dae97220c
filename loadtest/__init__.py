"""The locustfile, and a module for each benchmark's command. They may use every folder here."""
