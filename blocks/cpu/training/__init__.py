"""The CPU kernels that training adds: backward passes, and the glue that no compiler fuses in an eager model."""
