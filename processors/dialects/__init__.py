"""One module for each serving framework, turning its spans into neutral milestones."""
