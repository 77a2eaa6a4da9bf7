"""Code that layouts share, including every heuristic for key roles, episode boundaries and success."""
