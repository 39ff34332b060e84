"""Graph rewrites that do not depend on a target."""
