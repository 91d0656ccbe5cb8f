"""Whether eager torch's result on a candidate is steady enough to hold a graph to."""
