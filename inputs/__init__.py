"""Reading and augmenting examples."""
