"""Stored teacher losses: the job that writes them, and the column that training reads."""
