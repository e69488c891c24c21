"""What a plan reads its rows from."""
