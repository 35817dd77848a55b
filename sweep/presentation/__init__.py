"""Results for people: summaries, advice, figures and the report."""
