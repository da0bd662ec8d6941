"""HTTP and text in processes of their own, beside the one that runs the step loop."""
