"""Numerical routines that know nothing of dynamics."""
