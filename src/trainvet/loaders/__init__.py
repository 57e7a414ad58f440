"""`trace` and `audit`: what a live loader yields."""
