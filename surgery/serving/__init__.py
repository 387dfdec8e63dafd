"""Running a model on several ranks for one caller."""
