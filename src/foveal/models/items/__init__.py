"""Models of point clouds, series and texts."""
