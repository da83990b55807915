"""A module per method: its formula, citation, defaults and search grid."""
