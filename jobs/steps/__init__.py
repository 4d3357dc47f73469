"""The night's steps, which run in the order of `runtime/step_list.py`. No step imports another."""
