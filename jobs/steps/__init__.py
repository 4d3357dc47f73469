"""The night's steps, in the order of `runtime/step_list.py`. None imports another."""
