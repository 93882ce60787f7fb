"""Will this model fit, and will it be served rightly? docs/check.md describes the method."""
