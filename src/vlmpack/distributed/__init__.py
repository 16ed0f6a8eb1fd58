"""Who the ranks are, and how they agree."""
