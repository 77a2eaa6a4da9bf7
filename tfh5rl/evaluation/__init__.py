"""Running a policy in an env, to evaluate and record it."""
