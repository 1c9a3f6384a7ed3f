"""What happens in a step: policies, scaling state, stages and the autograd function."""
