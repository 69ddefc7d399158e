"""Tables, plots, the page and exports."""
