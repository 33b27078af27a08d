"""Tokenizers, chat templates and downloads, for the program that embeds these modules."""
