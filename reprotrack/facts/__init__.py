"""How a run ran: the table of facts and knobs, and their readers."""
