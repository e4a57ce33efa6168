"""What layers, losses and scores need in order to give the same result in many processes as in one."""
