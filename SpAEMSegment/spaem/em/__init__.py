"""SpAEM as published: the atlas, EM under it, and the decision."""
