"""Run a step again, from the state it started in and without leaving a trace."""
