"""Code for the login node. It may use any library but the training stack."""
