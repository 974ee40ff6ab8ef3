"""The process that runs one instance of a Python model.

Another interpreter may run this folder, so it keeps to Python 3.8, numpy and relative imports.
"""
