"""The command line: entry point, help, completion and error formatting."""
