"""Hugging Face configs, read into layers and weights."""
