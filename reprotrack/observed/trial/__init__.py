"""What runs inside a trial's processes. It obeys the rules for code in the observed process."""
