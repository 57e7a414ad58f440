"""What every command reports: findings, coverage and the result that holds them."""
