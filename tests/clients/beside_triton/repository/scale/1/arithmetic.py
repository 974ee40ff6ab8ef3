"""A module beside model.py."""


def negated(x):
    return -x
