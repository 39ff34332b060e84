"""What any back end needs to know of a graph of primitives."""
