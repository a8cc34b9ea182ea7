"""`anycard top`: what the servers are doing now.

readings  asks one server for its models and its metrics
memory    measures the RAM that a server's processes take
watch     asks them all, again and again, and turns counters into rates
view      draws that as a table, or as plain text
screen    holds the terminal, and gives it back
"""
