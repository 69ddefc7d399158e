"""How far a quantised file or cache moves what a model would write."""
