"""Pure arithmetic: types, scales, multipliers, roundings, tables and windows."""
