"""After a run: losses by sample and by source, and answers by generation."""
