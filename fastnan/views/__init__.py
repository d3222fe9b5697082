"""Show a guard's history in a notebook: HTML, a plot and a DataFrame."""
