"""Speaker audits: was a speech recognizer trained on this speaker?"""
