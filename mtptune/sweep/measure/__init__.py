"""Spending the budget on launches."""
