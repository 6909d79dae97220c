"""From a log to the rows that training takes. It may use the config, and what `training` may."""
