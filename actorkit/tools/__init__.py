"""Functions that touch the outside world, and the guards that ration them."""
