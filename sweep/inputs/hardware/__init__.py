"""GPUs, and the engines that run on them."""
