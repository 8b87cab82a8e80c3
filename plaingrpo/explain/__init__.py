"""--explain: one real step, printed stage by stage."""
