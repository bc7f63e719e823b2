"""`load_state`: an audit of saved states instead of rows."""
