"""What people are shown of a model: its description, and the HTML page, live or on its own."""
