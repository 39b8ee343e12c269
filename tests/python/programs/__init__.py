"""Random PyTorch programs with one rule: every value that a program reads is right, or the program
has had an exception first.

steps.py is their language, generate.py writes one for a seed, and model.py says what it must read.
interpreter.py runs it on a rank, crew.py keeps the ranks, and search.py runs many.
"""
