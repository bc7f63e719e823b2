"""Errors, column conversion, roles and the row rules that every other layer shares."""
