"""A CPU's quick decoding step: its cores, replaying the forward pass, and screening the head."""
