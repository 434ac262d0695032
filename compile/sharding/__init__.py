"""Running one model on several devices: split over the processes that `torchrun` starts, from outside the blocks."""
