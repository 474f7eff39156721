"""What a step costs, beside its peers and beside a plain copy of memory."""
