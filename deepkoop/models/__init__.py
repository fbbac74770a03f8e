"""The Koopman model and its parts: embedding, dictionary, operator, flow map and spectrum.

Samples are rows: ``lift(x_next) = lift(x) @ K``. An eigenfunction is ``lift(x) @ v`` with
``K v = multiplier * v``. A multiplier is a discrete-time eigenvalue, and a rate a continuous-time
one.
"""
