"""Makes a module compute in the engine where it stands, and keeps that in step with its weights."""
