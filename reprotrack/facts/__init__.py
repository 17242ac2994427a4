"""What both sides know about facts: the recorded process that writes them, and the commands that read them."""
