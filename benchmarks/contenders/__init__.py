"""Each contender is a caller process, with workers of its own, that times rows when it is asked to."""
