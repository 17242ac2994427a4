"""What the commands find, as frozen values. report/ renders them."""
