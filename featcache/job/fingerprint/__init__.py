"""What a job can reach: its code in the user's own modules, and the circumstances that the code runs under."""
