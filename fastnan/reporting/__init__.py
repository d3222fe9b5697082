"""Tell the user: the log, advice, HTML, the plot and the DataFrame."""
