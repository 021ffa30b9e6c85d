"""Where budgets and jobs are kept: in memory, or in the user's own database."""
