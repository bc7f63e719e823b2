"""Table sources: frames, pandas tables and files."""
