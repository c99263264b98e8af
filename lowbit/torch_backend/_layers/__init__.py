"""Layers and whole models in few bits."""
