"""What is known of other libraries. None of them is imported here until the user has imported it."""
