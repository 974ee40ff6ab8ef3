"""Which of twenty common models merge and pad."""
