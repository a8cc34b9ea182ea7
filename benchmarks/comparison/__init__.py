"""`make bench`: anycard, the baseline engine and llama.cpp, timed in turns on this CPU."""
