"""Scoring of runs and predictions files, and the tables and reports that show the scores."""
