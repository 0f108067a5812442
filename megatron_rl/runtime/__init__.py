"""What any of our processes needs: errors, its rank, and a safe place for users' code."""
