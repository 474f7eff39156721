"""Muon's part of a step: which weights are matrices, who orthogonalises each, and how."""
