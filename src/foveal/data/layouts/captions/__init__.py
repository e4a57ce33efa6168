"""Images with captions, from lists, Flickr's tokens and COCO."""
