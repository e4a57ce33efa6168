"""Images that need no labels: any folder, CelebA with its partition list, or IDX files."""
