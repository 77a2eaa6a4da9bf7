"""Opening files, and the views of their episodes."""
