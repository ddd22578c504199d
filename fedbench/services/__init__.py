"""Speech recognizers that were trained elsewhere: local models, user functions and recorded transcripts."""
