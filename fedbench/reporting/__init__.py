"""Result files, figures, the HTML report and W&B."""
