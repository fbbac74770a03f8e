"""Figures, TensorBoard summaries and the HTML report of a job."""
