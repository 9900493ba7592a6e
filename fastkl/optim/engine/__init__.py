"""What the rules share: checking parameters, flat state, rounds of messages, and saving."""
