"""The stored formats. Each carries a version, and every released version stays readable."""
