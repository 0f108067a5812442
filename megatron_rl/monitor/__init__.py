"""Monitoring of a run: progress on the terminal, saved metrics, trackers and the HTML report."""
