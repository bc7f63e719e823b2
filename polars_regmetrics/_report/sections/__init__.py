"""One module for each section of the page, with its tables and its blocks."""
