"""The benchmark across shapes, features and commands. It may use the other commands, and every folder."""
