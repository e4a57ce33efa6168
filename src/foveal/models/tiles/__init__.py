"""A classifier of large images, which reads the patch features of all their tiles."""
