"""What both bridges share: the executable, budgets, the plan cache, reports and ranks."""
