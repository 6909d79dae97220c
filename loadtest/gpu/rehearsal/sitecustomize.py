"""Python runs this at start-up if its folder is on PYTHONPATH, and so every worker of a real command gets the card."""

from loadtest.gpu.stand_in_card import install

install()
