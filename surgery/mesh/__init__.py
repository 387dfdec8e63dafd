"""How the ranks of a job are laid out along named axes."""
