"""One module for each framework, which maps its settings and weights onto our model without importing it."""
