def screen_lines(text, columns=100):
    """As a terminal wraps it."""
    return sum(max(1, -(-len(line) // columns)) for line in text.splitlines())
