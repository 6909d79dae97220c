"""Reading users' tables and JSON files. It may use only `dinserve`."""
