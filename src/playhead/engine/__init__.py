"""The life of a request, the step loop, and the two engines that programs use."""
