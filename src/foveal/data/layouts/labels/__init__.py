"""Images with one label each, from class folders and lists."""
