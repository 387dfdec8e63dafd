"""One matplotlib picture to a file. matplotlib is imported when one is drawn."""
