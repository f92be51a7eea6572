"""Computing the rows of each optimizer step with little or no padding."""
