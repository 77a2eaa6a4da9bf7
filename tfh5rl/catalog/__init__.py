"""The episode table, the builder that layouts fill in, and its validation."""
