"""Starts engines quickly, by forking them from a process that has done the imports."""
