"""Scoring jobs on a device, behind one interface. It may use `kernels` and `bundle`."""
