"""Caption metrics and their confidence intervals: text in, numbers out."""
