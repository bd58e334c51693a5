"""Folders and caption tables read as samples, their split, and the figures measured on them."""
