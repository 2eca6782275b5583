"""Templates for sm_90 in Gluon, whose warps specialise."""
