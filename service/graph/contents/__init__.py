"""What a weight holds: its statistics, and a page of its values."""
