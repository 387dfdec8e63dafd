"""Results as text for terminals and as HTML for notebooks."""
