"""Turns a call of a layer into a program."""
