"""What a call changes, for the passes under which not every rank makes all of it."""
