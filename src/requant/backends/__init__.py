"""From a plan to code for some machine."""
