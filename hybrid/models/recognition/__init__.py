"""Finds out what a module computes, by running its code on a small stand-in and comparing with ours."""
