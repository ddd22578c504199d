"""Question-answer datasets."""
