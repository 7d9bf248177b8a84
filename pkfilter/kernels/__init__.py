"""From expressions to machine code: time steps, vector maths, random numbers and the cache."""
